"""The step in PyTorch: a compiled block and a compiled loss, under autocast, with the fused optimizer.

PyTorch keeps its FP8 layers in another package, so the tensorwise recipe is written out here on `torch._scaled_mm`.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.card import llama

KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]


def rounded(x, dtype):
    top = torch.finfo(dtype).max
    scale = x.abs().max().float().clamp(min=1e-12) / top
    return (x.float() / scale).clamp(-top, top).to(dtype), scale


def product(a, a_scale, b, b_scale, fast=False):
    """`a @ b.T`. The library wants both operands contiguous along the sum."""
    return torch._scaled_mm(
        a.contiguous(), b.contiguous().t(), a_scale, b_scale, out_dtype=torch.bfloat16, use_fast_accum=fast
    )


class FP8Product(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        operands = *rounded(x, torch.float8_e4m3fn), *rounded(weight, torch.float8_e4m3fn)
        context.save_for_backward(*operands)
        return product(*operands, fast=True)

    @staticmethod
    def backward(context, g):
        x, x_scale, weight, weight_scale = context.saved_tensors
        g, scale = rounded(g, torch.float8_e5m2)
        return product(g, scale, weight.t(), weight_scale), product(g.t(), scale, x.t(), x_scale).float()


def weight(size, name, shape, device):
    pattern, count = torch.from_numpy(llama.pattern(size, name)).to(device), math.prod(shape)
    return nn.Parameter(pattern.repeat(-(-count // len(pattern)))[:count].reshape(shape).clone())


class Block(nn.Module):
    def __init__(self, size, fp8, index, device):
        super().__init__()
        self.head, self.fp8 = size.head, fp8
        for name, shape in size.projections.items():
            setattr(self, name, weight(size, f"{index}.{name}", shape, device))
        self.norm1, self.norm2 = (nn.RMSNorm(size.width, llama.EPSILON, device=device) for _ in range(2))

    def project(self, x, weight):
        if not self.fp8:
            return F.linear(x, weight)
        return FP8Product.apply(x.flatten(0, 1).bfloat16(), weight).unflatten(0, x.shape[:2])

    def forward(self, x, cos, sin):
        def rotate(x):
            a, b = x.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)

        y = self.norm1(x)
        q, k, v = (self.project(y, w).unflatten(2, (-1, self.head)) for w in (self.q, self.k, self.v))
        q, k, v = (part.transpose(1, 2) for part in (rotate(q), rotate(k), v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.project(y.transpose(1, 2).flatten(2), self.o)
        y = self.norm2(x)
        return x + self.project(F.silu(self.project(y, self.gate)) * self.project(y, self.up), self.down)


class Loss(nn.Module):
    def __init__(self, size, device):
        super().__init__()
        self.table = weight(size, "embed", (size.vocabulary, size.width), device)
        self.norm = nn.RMSNorm(size.width, llama.EPSILON, device=device)

    def forward(self, x, labels):
        return F.cross_entropy(F.linear(self.norm(x), self.table).flatten(0, 1).float(), labels.flatten())


class Trainer:
    def __init__(self, size, fp8):
        self.device = device = "cpu" if size == llama.TINY else "cuda"
        self.ids = torch.from_numpy(llama.tokens(size)).to(device).long()
        self.labels = F.pad(self.ids[:, 1:], (0, 1), value=-100)
        self.rotations = [torch.from_numpy(table[:, None]).to(device) for table in llama.rotations(size)]
        self.blocks = [Block(size, fp8, index, device) for index in range(size.depth)]
        self.loss = Loss(size, device)
        self.params = []
        # The blocks share one compiled program. On a CPU, generating its C++ would take a minute.
        for module in (*self.blocks, self.loss):
            module.compile(backend="inductor" if device == "cuda" else "eager", dynamic=False, fullgraph=True)
            self.params += module.parameters()
        self.optimizer = torch.optim.AdamW(self.params, llama.RATE, weight_decay=llama.DECAY, fused=True)

    def step(self):
        with torch.autocast(self.device, torch.bfloat16), sdpa_kernel(KERNELS, set_priority=True):
            x = F.embedding(self.ids, self.loss.table)
            for block in self.blocks:
                x = block(x, *self.rotations)
            loss = self.loss(x, self.labels)
        loss.backward()
        nn.utils.clip_grad_norm_(self.params, llama.CLIP)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def wait(self):
        if self.device == "cuda":
            torch.cuda.synchronize()

    def peak_bytes(self):
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else None
