"""Fine-tunes an image classifier from the Hugging Face Hub, sharded over the devices, and exports it.

    python examples/finetune_vit.py                   # google/vit-base-patch16-224 on scikit-learn's digits
    python examples/finetune_vit.py --images photos   # photos/cat/1.jpg, photos/dog/2.png, ...
    python examples/finetune_vit.py facebook/dinov2-small --images photos --size 224 --blocks 12 --steps 500

funcnn has no ViT of its own: transformers' code is imported. transformers opens the folder that this writes.
"""

import argparse
import json
import re
import sys
import time
from pathlib import Path

import jax
import numpy as np
from PIL import Image, ImageOps

import funcnn as fn
import funcnn.functional as F

PROCESSOR = "preprocessor_config.json"


def digits():
    from sklearn.datasets import load_digits

    data = load_digits()
    images = [Image.fromarray((image * 255 / 16).astype(np.uint8)) for image in data.images]
    return images, data.target, [str(name) for name in data.target_names]


def folder_of_classes(folder):
    """The paths of the images, their labels, and the names of the classes."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    classes = {}
    for path in sorted(folder.glob("[!.]*/**/[!.]*")):
        if path.suffix.lower() in suffixes and path.is_file():
            classes.setdefault(path.relative_to(folder).parts[0], []).append(path)
    if len(classes) < 2:
        sys.exit(f"expected {folder} to hold a folder of images for each of two or more classes.")
    labels = [label for label, paths in enumerate(classes.values()) for _ in paths]
    return [path for paths in classes.values() for path in paths], np.array(labels), list(classes)


def pixels(image, size):
    """`(3, size, size)` bytes of an image or a file."""
    if isinstance(image, Path):
        try:
            with Image.open(image) as file:
                image = ImageOps.exif_transpose(file)
        except OSError as error:
            sys.exit(f"cannot read {image}: {error}")
    if image.mode.startswith("I;16"):  # Converting would clip it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR)).transpose(2, 0, 1)


def at_size(model, params, size, plan):
    """The model for images of another size: its table of positions is resampled, so no caller need do that."""
    tensors = fn.checkpoint.state_dict(model, params)
    key = next(key for key in tensors if key.endswith("position_embeddings"))
    table, old, new = (
        np.asarray(tensors[key]),
        *(n // model.config.patch_size for n in (model.config.image_size, size)),
    )
    tokens, grid = table[:, : -(old**2)], table[:, -(old**2) :].reshape(1, old, old, -1).transpose(0, 3, 1, 2)
    grid = F.interpolate(grid, (new, new), mode="bicubic").reshape(1, -1, new**2).swapaxes(1, 2)
    model = fn.models.from_config(model.config.with_(image_size=size))
    resampled = tensors | {key: np.concatenate([tokens, grid], axis=1)}
    return model, fn.checkpoint.load_state_dict(model, resampled, sharding=plan)[0]


def without_first_blocks(model, count):
    """The model with its embeddings and its first `count` blocks frozen."""
    first = re.compile(rf".*\.(embeddings|layers?\.({'|'.join(map(str, range(count)))}))")
    return fn.freeze(model, lambda _, name: bool(first.fullmatch(name))) if count > 0 else model


def loss(model, batch):
    logits = model(batch["images"])
    return F.cross_entropy(logits, batch["labels"]), {
        "accuracy": (logits.argmax(-1) == batch["labels"]).mean()
    }


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "model", nargs="?", default="google/vit-base-patch16-224", help="a Hub id or a folder"
    )
    parser.add_argument("--images", type=Path, help="a folder with a subfolder for each class")
    parser.add_argument("--size", type=int, default=64, help="the images' side; 224 is better, on a GPU")
    parser.add_argument("--blocks", type=int, default=4, help="how many of the last blocks train")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--out", type=Path, default=Path("runs/vit"))
    parser.add_argument("--cpu-devices", type=int, default=2, help="simulated, without a GPU")
    args = parser.parse_args()
    if min(args.size, args.steps, args.batch) < 1 or args.blocks < 0:
        parser.error("--size, --steps and --batch must be 1 or more, and --blocks 0 or more")
    if args.out.exists() and any(args.out.iterdir()):
        parser.error(f"{args.out} is not empty. Delete it, or choose another --out")
    return args


def main():
    args = parse_arguments()
    fn.configure_cpu(devices=args.cpu_devices)
    images, labels, names = folder_of_classes(args.images) if args.images else digits()
    images = np.stack([pixels(image, args.size) for image in images])
    rng = np.random.default_rng(0)
    held_out, training = np.split(rng.permutation(len(labels)), [min(128, len(labels) // 5 or 1)])

    plan = fn.sharding.Plan(fn.sharding.mesh(data=-1), fsdp="data")
    model, params, _ = fn.models.from_pretrained(
        args.model,
        sharding=plan,
        num_labels=len(names),
        config={"id2label": dict(enumerate(names))},
        ignore="classifier.*",
    )
    if args.size % model.config.patch_size:
        sys.exit(f"--size must be a multiple of {model.config.patch_size}, the side of this model's patches.")
    processor = json.loads(model.config.files.get(PROCESSOR, b"{}"))
    mean, std = (np.reshape(processor.get(name, 0.5), (-1, 1, 1)) for name in ("image_mean", "image_std"))
    processor = {
        "image_processor_type": "ViTImageProcessor",
        "size": {"height": args.size, "width": args.size},
        "image_mean": np.resize(mean, 3).tolist(),
        "image_std": np.resize(std, 3).tolist(),
    }
    model = model.with_(config=model.config.with_files({PROCESSOR: json.dumps(processor, indent=2).encode()}))
    model, params = at_size(model, params, args.size, plan)
    model = without_first_blocks(model, model.config.num_hidden_layers - args.blocks)

    def batch_of(rows):
        normalised = ((images[rows] / 255 - mean) / std).astype(np.float32)
        return plan.shard_batch({"images": normalised, "labels": labels[rows]})

    opt = fn.optim.adamw(args.lr)
    run = fn.TrainState.create(params, opt, model=model, rng=jax.random.key(0))
    step = fn.train_step(model, loss, opt)
    print(
        f"{model.torch_class.__name__}, {len(training)} images, {len(names)} classes, {jax.device_count()} devices"
    )
    for index in range(1, args.steps + 1):
        started = time.perf_counter()
        run, metrics = step(run, batch_of(rng.choice(training, args.batch)))
        print(
            f"step {index}: loss {float(metrics['loss']):.3f}, {time.perf_counter() - started:.1f} s",
            flush=True,
        )
    fn.models.save_pretrained(args.out, model, run.params)

    batches = (batch_of(held_out[at : at + args.batch]) for at in range(0, len(held_out), args.batch))
    print(
        f"accuracy on {len(held_out)} held-out images: {fn.evaluate(model, loss, run, batches)['accuracy']:.1%}"
    )
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
