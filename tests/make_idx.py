"""Write a tiny MNIST-format data set that a network learns in a few steps: make_idx.py FOLDER [TRAIN [TEST [SIDE]]]"""

import gzip
import random
import struct
import sys
from pathlib import Path

CLASSES = 10


def picture(label, side, noise):
    """Stripes, whose direction and period give the class."""
    period, upright = 2 + label // 2, label % 2
    places = [i % side if upright else i // side for i in range(side * side)]
    return bytes(160 * (at % period == 0) + n % 96 for at, n in zip(places, noise.randbytes(side * side), strict=True))


def write_set(folder, train=640, test=100, side=28):
    noise = random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ("train", train), ("t10k", test):
        labels = bytes((CLASSES - 1 - i) % CLASSES for i in range(count))
        images = struct.pack(">4I", 0x803, count, side, side) + b"".join(
            picture(label, side, noise) for label in labels
        )
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images, 1))
        (folder / f"{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(struct.pack(">2I", 0x801, count) + labels))


if __name__ == "__main__":
    write_set(Path(sys.argv[1]), *map(int, sys.argv[2:]))
