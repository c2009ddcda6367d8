"""Many questions about one image, a job's memory as its images grow, and a file that lies.

python -m benchmarks.images speed|memory|bomb

`speed` runs SmolVLM-256M-Instruct with its default tiling. Its rival is the cheapest plain way: the
options get letters, so that one forward of the model answers a whole question.
"""

import argparse
import io
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import datasets
import numpy as np
import psutil
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks import tiny_vision
from examples.draw_shapes import draw
from prefixscore import RowError, Scorer
from prefixscore._engine.hf.precision import float32_tolerance
from prefixscore._model import quiet_libraries

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = {
    "What shape is this?": ["circle", "square", "triangle", "star"],
    "What colour is the shape?": ["red", "green", "blue", "yellow"],
    "What colour is the background?": ["white", "black", "grey", "brown"],
    "How many shapes are there?": ["one", "two", "three", "four"],
    "What kind of picture is it?": ["a drawing", "a photo", "a scan", "a screenshot"],
    "Where is the shape?": ["in the middle", "on the left", "on the right", "at the top"],
    "How large is the shape?": ["tiny", "small", "large", "it fills the picture"],
    "What text is in the picture?": ["none", "a title", "a number", "a signature"],
    "How is the shape filled?": ["solid", "striped", "dotted", "it is empty"],
    "Who is the picture for?": ["children", "doctors", "pilots", "lawyers"],
}


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def speed() -> None:
    scorer, processor = Scorer(MODEL), AutoProcessor.from_pretrained(MODEL)
    model = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    scorer._model.engine.see()
    letters = [processor.tokenizer.encode(f" {x}", add_special_tokens=False)[0] for x in "ABCD"]
    asked = [{"question": text, "options": options} for text, options in QUESTIONS.items()]
    prompts = [
        "\n".join([text, *(f"{x}. {option}" for x, option in zip("ABCD", options, strict=True))])
        for text, options in QUESTIONS.items()
    ]
    image, other = draw(0)[0], draw(1)[0]

    @torch.inference_mode()
    def forward(prompt: str) -> list[float]:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        inputs = processor(text=[text], images=[[image]], return_tensors="pt")
        logits = model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1]
        return logits.log_softmax(-1)[letters].tolist()

    _, ten = timed(lambda: scorer.decide(None, asked, images=[image]))
    tokens = scorer.stats.computed_tokens
    _, again = timed(lambda: scorer.decide("A picture.", asked[:1], images=[image]))
    ours = [[s.log_prob for s in scorer.score(p, [*"ABCD"], images=[image])] for p in prompts]
    _, one = timed(lambda: scorer.decide(None, asked[:1], images=[other]))
    own, plain = timed(lambda: list(map(forward, prompts)))
    gaps = np.abs(np.subtract(ours, own))
    print(f"| A forward for each of ten questions | {plain:.1f} s | 1 |")
    print(f"| Ten questions ({tokens:,} tokens) | {ten:.1f} s | {plain / ten:.1f} times as fast |")
    print(f"| One question | {one:.1f} s | ten cost {ten / one:.2f} times as much |")
    print(f"| One more, with the image in the cache | {again:.2f} s | |")
    print(f"The 40 scores are within {gaps.max():.1e} of the forwards'.")
    if (gaps > float32_tolerance(own)).any():
        raise SystemExit("That is beyond the tolerance.")


def tiny_folder(folder: Path) -> str:
    processor = tiny_vision.tiny_processor("idefics3")
    return tiny_vision.save(tiny_vision.tiny_vision_model("idefics3", processor), processor, folder)


def photo(number: int) -> bytes:
    """A JPEG of 640 by 480 and about 100 KB, as a photo is."""
    grain = np.random.default_rng(number).integers(0, 256, (120, 160, 3), np.uint8)
    Image.fromarray(grain).resize((640, 480)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def memory() -> None:
    """The model is tiny, so that its weights hide nothing."""
    with tempfile.TemporaryDirectory() as name:
        folder, photos = Path(name), list(map(photo, range(1000)))
        command = [sys.executable, "-m", "prefixscore", "score", "--no-ray", "--overwrite"]
        command += ["--model", tiny_folder(folder / "model"), "--image-column", "image"]
        command += ["--template", "What is it?", "--candidate", "a cat", "--candidate", "a dog"]
        for number, data in enumerate(photos):
            (folder / f"{number}.jpg").write_bytes(data)
        for count in (100, 1000):
            paths = [f"{number}.jpg" for number in range(count)]
            (folder / f"{count}.csv").write_text("\n".join(["image", *paths]))
            cells = [{"bytes": data, "path": None} for data in photos[:count]]
            rows = datasets.Dataset.from_dict({"image": cells}).cast_column(
                "image", datasets.Image()
            )
            rows.to_parquet(folder / f"{count}.parquet")
        print("| Peak memory, MiB | 100 images | 1,000 images | Growth |\n|---|--:|--:|--:|")
        for kind in ("csv", "parquet"):
            few, many = (peak([*command, f"{name}/{n}.{kind}", f"{name}/out"]) for n in (100, 1000))
            print(f"| {kind} | {few:.0f} | {many:.0f} | {many / few - 1:.1%} |")


def peak(command: list[str]) -> float:
    """A small process starts it, since a child's peak begins at its parent's."""
    starter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    done = subprocess.run(
        [sys.executable, "-c", starter, *command], capture_output=True, check=True
    )
    return int(done.stdout.split()[-1]) / 1024


def png_that_claims(width: int, height: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n"
        + header
        + chunk(b"IDAT", zlib.compress(bytes(99)))
        + chunk(b"IEND", b"")
    )


def bomb() -> None:
    """Files that claim 40,000 by 25,000 pixels, with room for only 200 MiB more."""
    jpeg, size = bytearray(photo(0)), (40000, 25000)
    struct.pack_into(">HH", jpeg, jpeg.index(b"\xff\xc0") + 5, *size[::-1])
    tiny_vision.noise(0).save(file := io.BytesIO(), "GIF")
    struct.pack_into("<HH", gif := bytearray(file.getvalue()), 6, *size)
    with tempfile.TemporaryDirectory() as folder:
        scorer = Scorer(tiny_folder(Path(folder)))
        scorer.score("What is it?", ["a cat"], images=[photo(0)])
    cap = psutil.Process(os.getpid()).memory_info().vms + (200 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    for kind, data in {"PNG": png_that_claims(*size), "JPEG": jpeg, "GIF": gif}.items():
        began = time.perf_counter()
        try:
            scorer.score("What is it?", ["a cat"], images=[data])
            raise SystemExit(f"The {kind} file was scored.")
        except RowError as error:
            print(f"{kind}: refused in {1000 * (time.perf_counter() - began):.1f} ms; {error}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["speed", "memory", "bomb"])
    quiet_libraries()
    {"speed": speed, "memory": memory, "bomb": bomb}[parser.parse_args().part]()
