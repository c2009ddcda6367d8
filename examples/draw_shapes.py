"""Draws pictures of coloured shapes, and lists them in a CSV file.

python examples/draw_shapes.py FOLDER [COUNT]
"""

import csv
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SHAPES, COLOURS = ("circle", "square", "triangle"), ("red", "green", "blue", "yellow")


def draw(number: int) -> tuple[Image.Image, str, str]:
    """A picture, with its shape and its colour."""
    draws, image = random.Random(number), Image.new("RGB", (400, 300), "white")
    shape, colour = SHAPES[number % len(SHAPES)], COLOURS[number % len(COLOURS)]
    centre, radius = (draws.randint(120, 280), draws.randint(120, 180)), draws.randint(60, 110)
    if shape == "circle":
        ImageDraw.Draw(image).circle(centre, radius, colour)
    else:
        ImageDraw.Draw(image).regular_polygon((centre, radius), 3 + (shape == "square"), 0, colour)
    return image, shape, colour


def save(folder: Path, count: int) -> Path:
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    with open(folder / "shapes.csv", "w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["picture", "shape", "colour"])
        for number in range(count):
            image, shape, colour = draw(number)
            image.save(folder / (path := f"pictures/{number}.png"))
            rows.writerow([path, shape, colour])
    return folder / "shapes.csv"


if __name__ == "__main__":
    print(save(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 12))
