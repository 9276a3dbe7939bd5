"""Small networks in the styles of well-known ones, which funcnn and PyTorch spell alike.

They show what single operations cannot: the cost of the steps between two layers.
"""

from functools import partial


class Networks:
    """Builds with one library: its layers, its `concatenate(arrays, axis)` and its `permute(x, axes)`."""

    def __init__(self, nn, concatenate, permute):
        class Wired(nn.Module):
            """`function(x, *parts)`, where each part is a list of layers."""

            def __init__(self, function, *parts):
                super().__init__()
                self.function = function
                self.parts = nn.ModuleList([nn.Sequential(*part) for part in parts])

            def forward(self, x):
                return self.function(x, *self.parts)

        self.nn, self.wired = nn, Wired
        self.residual = lambda *body: Wired(lambda x, body: x + body(x), body)
        self.branches = partial(Wired, lambda x, *parts: concatenate([part(x) for part in parts], 1))
        self.permute = lambda *axes: Wired(lambda x: permute(x, axes))

    def build(self, name):
        return self.nn.Sequential(*getattr(self, name)())

    def conv(self, inputs, outputs, kernel=3, stride=1, groups=1, bias=True):
        return self.nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, groups=groups, bias=bias)

    def unit(self, inputs, outputs, *options, activation="ReLU"):
        conv, norm = self.conv(inputs, outputs, *options, bias=False), self.nn.BatchNorm2d(outputs)
        return self.nn.Sequential(conv, norm, getattr(self.nn, activation)())

    def head(self, inputs):
        return [self.nn.AdaptiveAvgPool2d(1), self.nn.Flatten(), self.nn.Linear(inputs, 10)]

    def token_head(self, inputs):
        return [self.wired(lambda x: x.mean(1)), self.nn.Linear(inputs, 10)]

    def vgg(self):
        nn = self.nn
        for i, o in (3, 32), (32, 64), (64, 128):
            yield from (self.conv(i, o), nn.ReLU(), self.conv(o, o), nn.ReLU(), nn.MaxPool2d(2))
        yield from self.head(128)

    def squeezenet(self):
        nn = self.nn
        yield from (nn.Conv2d(3, 64, 3, 2), nn.ReLU(), nn.MaxPool2d(3, 2, ceil_mode=True))
        for inputs, narrow in (64, 16), (128, 16), (128, 32):
            yield from (self.conv(inputs, narrow, 1), nn.ReLU())
            yield self.branches(*([self.conv(narrow, 4 * narrow, kernel), nn.ReLU()] for kernel in (1, 3)))
        yield from self.head(256)

    def densenet(self):
        nn = self.nn
        yield from (self.unit(3, 32, 3, 2), nn.MaxPool2d(3, 2, 1))
        for inputs in range(32, 96, 16):
            grow = [
                nn.BatchNorm2d(inputs),
                nn.ReLU(),
                self.unit(inputs, 64, 1),
                self.conv(64, 16, bias=False),
            ]
            yield self.branches([], grow)
        yield from self.head(96)

    def resnext(self):
        yield self.unit(3, 256, 8, 8)
        for width, groups in (128, 32), (256, 32), (256, 16):
            mix = self.unit(width, width, 3, 1, groups)
            yield self.residual(
                self.unit(256, width, 1), mix, self.unit(width, 256, 1, activation="Identity")
            )
        yield from self.head(256)

    def efficientnet(self):
        nn, unit = self.nn, partial(self.unit, activation="SiLU")
        yield unit(3, 16, 3, 2)
        for inputs, outputs, kernel, stride in (16, 24, 3, 2), (24, 24, 3, 1), (24, 40, 5, 2), (40, 40, 5, 1):
            wide = 4 * inputs
            gate = [self.conv(wide, inputs, 1), nn.SiLU(), self.conv(inputs, wide, 1), nn.Sigmoid()]
            block = nn.Sequential(
                unit(inputs, wide, 1),
                unit(wide, wide, kernel, stride, wide),
                self.wired(lambda x, gate: x * gate(x), [nn.AdaptiveAvgPool2d(1), *gate]),
                unit(wide, outputs, 1, activation="Identity"),
            )
            yield self.residual(block) if stride == 1 else block
        yield from self.head(40)

    def convnext(self):
        nn = self.nn
        yield nn.Conv2d(3, 64, 4, 4)
        for _ in range(2):
            mix = self.conv(64, 64, 7, groups=64)
            mlp = nn.LayerNorm(64), nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)
            yield self.residual(mix, self.permute(0, 2, 3, 1), *mlp, self.permute(0, 3, 1, 2))
        yield from self.head(64)

    def unet(self):
        nn = self.nn

        def level(width, inner):
            up = nn.Upsample(scale_factor=2, mode="bilinear"), self.unit(2 * width, width, 1)
            lower = [nn.MaxPool2d(2), self.unit(width, 2 * width), *inner, *up]
            return [self.branches([], lower), self.unit(2 * width, width)]

        return [self.unit(3, 16), *level(16, level(32, [self.unit(64, 64)])), *self.head(16)]

    def diffusion(self):
        nn = self.nn

        def layer():
            return nn.Sequential(nn.GroupNorm(8, 64), nn.SiLU(), self.conv(64, 64))

        lower = nn.AvgPool2d(2), self.residual(layer(), layer()), nn.Upsample(scale_factor=2)
        return [self.conv(3, 64), self.residual(layer(), layer()), *lower, layer(), *self.head(64)]

    def cyclegan(self):
        nn = self.nn

        def layer(inputs, outputs, kernel):
            conv = nn.Conv2d(inputs, outputs, kernel)
            return nn.Sequential(nn.ReflectionPad2d(kernel // 2), conv, nn.InstanceNorm2d(outputs))

        yield from (layer(3, 32, 7), nn.ReLU(), self.conv(32, 64, 4, 2), nn.LeakyReLU(0.2))
        yield from (self.residual(layer(64, 64, 3), nn.ReLU(), layer(64, 64, 3)) for _ in range(2))
        yield from self.head(64)

    def espcn(self):
        nn = self.nn
        yield from (self.conv(3, 32, 5), nn.PReLU(32), self.conv(32, 128), nn.PixelShuffle(2), nn.PReLU(32))
        yield from (self.conv(32, 3), *self.head(3))

    def c3d(self):
        nn = self.nn
        for i, o in (3, 16), (16, 32), (32, 64):
            yield from (nn.Conv3d(i, o, 3, padding=1), nn.BatchNorm3d(o), nn.ReLU(), nn.MaxPool3d(2))
        yield from (nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(64, 10))

    def wav2vec(self):
        for shape in (1, 128, 10, 5), (128, 128, 3, 2), (128, 128, 3, 2):
            yield from (self.nn.Conv1d(*shape), self.nn.GELU())
        yield from (self.permute(0, 2, 1), *self.token_head(128))

    def vit(self):
        nn = self.nn
        yield from (nn.Conv2d(3, 192, 8, 8), nn.Flatten(2), self.permute(0, 2, 1))
        for _ in range(2):
            yield nn.TransformerEncoderLayer(192, 4, 768, 0.0, "gelu", batch_first=True, norm_first=True)
        yield from self.token_head(192)

    def swiglu(self):
        nn, linear = self.nn, partial(self.nn.Linear, bias=False)
        for _ in range(3):
            gated = self.wired(lambda x, a, b: a(x) * b(x), [linear(256, 768), nn.SiLU()], [linear(256, 768)])
            yield self.residual(nn.RMSNorm(256), gated, linear(768, 256))
        yield from self.token_head(256)

    def bigru(self):
        gru = self.nn.GRU(64, 128, 2, batch_first=True, bidirectional=True)
        return [self.wired(lambda x, gru: gru(x)[0], [gru]), *self.token_head(256)]


# Each network's input.
SHAPES = {
    "vgg": (16, 3, 32, 32),
    **dict.fromkeys(("squeezenet", "densenet", "resnext", "efficientnet", "convnext"), (16, 3, 96, 96)),
    "unet": (8, 3, 64, 64),
    "diffusion": (8, 3, 32, 32),
    "cyclegan": (4, 3, 64, 64),
    "espcn": (8, 3, 48, 48),
    "c3d": (4, 3, 16, 32, 32),
    "wav2vec": (4, 1, 16000),
    "vit": (8, 3, 96, 96),
    "swiglu": (8, 256, 256),
    "bigru": (32, 64, 64),
}
