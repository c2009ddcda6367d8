"""Batch jobs over images: where their files are, resuming, fitting and the report."""

import base64
import io
import json
import os
import re
import signal
from types import SimpleNamespace
from unittest import mock

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from PIL import Image

import prefixscore
from examples.draw_shapes import SHAPES, draw, save
from prefixscore import RowError, Scorer, UsageError
from prefixscore._batch.stages import PartReader
from prefixscore._inputs.images import ImageFolders
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.scan import scan_inputs
from prefixscore.tasks import ScoreTask
from tests.cluster.test_pipeline import bucket  # noqa: F401
from tests.support import near

FLAGS = ["--image-column", "picture", "--template", "What?", "--gold-column", "shape"]
FLAGS += [text for shape in SHAPES for text in ("--candidate", shape)]


@pytest.fixture(scope="module")
def right(smol):
    return near([smol.own("What?", [draw(number)[0]], SHAPES[0]) for number in range(6)])


@pytest.fixture
def shapes(tmp_path):
    return save(tmp_path / "shapes", 6)


@pytest.fixture
def job(score, smol, shapes):
    return lambda *flags, source=shapes, **options: score(
        source, *FLAGS, "--rows-per-part", 2, *flags, model=smol.folder, **options
    )


def first_scores(output):
    rows = pq.read_table(output).sort_by("source_row")
    return [scores[0]["log_prob"] for scores in rows["scores"].to_pylist()]


def test_a_job_on_ray_reads_paths_and_outlives_a_kill(shared_ray, smol, shapes, right, tmp_path):
    died = tmp_path / "died"

    class Deadly(ScoreTask):
        def run(self, model, rows):
            if (tmp_path / "out" / "part-00000.parquet").exists() and not died.exists():
                died.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().run(model, rows)

    task = Deadly(image_column="picture", template="What?", candidates=SHAPES)
    options = {"model": smol.folder, "task": task, "device": "cpu", "rows_per_part": 2}
    prefixscore.run(shapes, tmp_path / "out", **options)
    assert died.exists() and first_scores(tmp_path / "out") == right


def test_a_resume_does_only_what_is_left_and_notices_a_changed_image(job, shapes, right, tmp_path):
    out, picture = tmp_path / "out", shapes.parent / "pictures" / "3.png"
    assert ["Images", "6", "encoded"] in map(str.split, job().out.splitlines())
    for name in ("_SUCCESS", "part-00002.parquet"):
        (out / name).unlink()
    assert re.search("Images +2 encoded", job().out) and first_scores(out) == right
    assert "--processor-option" in job("--processor-option", "do_image_splitting=false").err

    picture.unlink()
    assert "the image 'pictures/3.png' is gone" in job().err
    draw(0)[0].save(picture)
    refused = job()
    assert refused.status == 2
    assert f"'pictures/3.png' has changed since {out}/part-00001.parquet was" in refused.err
    (out / "part-00001.parquet").unlink()
    assert job().status == 0 and first_scores(out)[3] == near(first_scores(out)[0])


def test_a_datasets_file_and_the_thumbnails_of_its_mistakes(job, cli, shapes, right, tmp_path):
    images, names, _ = zip(*map(draw, range(6)), strict=True)
    kinds = datasets.Features({"picture": datasets.Image(), "shape": datasets.Value("string")})
    rows = datasets.Dataset.from_dict({"picture": images, "shape": names}, kinds)
    rows.to_parquet(tmp_path / "rows.parquet")
    assert (
        job("--group-prefixes", source=tmp_path / "rows.parquet", output=tmp_path / "bytes").status
        == 0
    )
    assert job().status == 0 and first_scores(tmp_path / "bytes") == right

    def shown(output):
        reported = cli("report", output, "--json", "--html", page := tmp_path / "page.html")
        mistakes = {
            f"row {row['source_row']}": row["text"] for row in json.loads(reported.out)["mistakes"]
        }
        found = re.findall(
            r'src="data:image/jpeg;base64,(.*?)" alt="An image of (.*?)"', page.read_text()
        )
        return mistakes, {
            name: Image.open(io.BytesIO(base64.b64decode(data))) for data, name in found
        }

    for output, text in (("bytes", "[image]"), ("out", "pictures/{}.png")):
        mistakes, thumbnails = shown(tmp_path / output)
        assert mistakes and thumbnails.keys() == mistakes.keys()
        for name, thumbnail in thumbnails.items():
            small = images[int(name[-1])].resize((192, 144))
            assert np.abs(np.subtract(thumbnail, small, dtype=int)).mean() < 3
            assert mistakes[name] == text.format(name[-1])
    draw(99)[0].save(shapes.parent / "pictures" / f"{name[-1]}.png")
    assert shown(tmp_path / "out")[1].keys() == mistakes.keys() - {name}


def test_each_file_has_its_own_folder_and_examples_theirs(job, cli, smol, shapes, tmp_path):
    for name, number in (("a", 0), ("b", 1)):
        (folder := tmp_path / "in" / name).mkdir(parents=True)
        draw(number)[0].save(folder / "it.png")
        (folder / "rows.csv").write_text("picture,shape\nit.png,circle\n")
    examples = tmp_path / "shapes" / "one.csv"
    examples.write_text("picture,shape\npictures/2.png,triangle\n")
    assert job("--examples", examples, source=tmp_path / "in").status == 0
    asked = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}
    before = [asked, {"role": "assistant", "content": "triangle"}]
    pairs = ([draw(2)[0], draw(number)[0]] for number in (0, 1))
    right = [smol.own([None, "What?"], pair, "circle", before=before) for pair in pairs]
    assert first_scores(tmp_path / "out") == near(right)
    assert re.search(r"⟨image: \d+ tokens⟩", job("--preview").out)


def test_images_beside_a_file_in_a_bucket(job, bucket, shapes, right, tmp_path):  # noqa: F811
    store = parse_location(bucket)
    pafs.copy_files(str(shapes.parent), "data/in", destination_filesystem=store.fs)
    with store.fs.open_output_stream("data/in/shapes.csv") as file:
        extra = f"s3://data/in/pictures/0.png,circle\ns3://data/0.png,circle\n{shapes},circle\n"
        file.write((shapes.read_text() + extra).encode())
    assert job(source=f"{bucket}/in/shapes.csv").status == 0
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert [row["scores"][0]["log_prob"] for row in rows[:6]] == right
    assert [str(row["error"])[:19] for row in rows[6:]] == ["None", *["image out of bounds"] * 2]
    with mock.patch.object(ImageFolders, "_contents", side_effect=OSError("SlowDown")):
        stopped = job("--overwrite", source=f"{bucket}/in/shapes.csv")
    assert stopped.status == 1 and "SlowDown" in stopped.err


def test_a_head_is_fitted_on_images(cli, smol, tmp_path):
    rows, head = save(tmp_path / "shapes", 24), tmp_path / "head"
    (labels := tmp_path / "labels.txt").write_text("red\ngreen\nblue\nyellow\n")
    options = {"do_image_splitting": False}
    flags = [
        "--model",
        smol.folder,
        "--no-ray",
        "--image-column",
        "picture",
        "--gold-column",
        "colour",
    ]
    flags += ["--question", "Colour?", "--candidates-file", labels]
    assert (
        cli("fit", rows, head, *flags, "--processor-option", "do_image_splitting=false").status == 0
    )
    assert (
        "was fitted with the processor options"
        in cli("decide", rows, tmp_path / "out", *flags, "--head", head).err
    )

    question = [{"question": "Colour?", "options": {c: c for c in labels.read_text().split()}}]
    shared, plain = (
        Scorer(smol.folder, head=head, processor_options=options, sharing=s)
        for s in ("auto", "off")
    )
    for image, _, colour in map(draw, range(100, 104)):
        [answer], [alone] = (one.decide(None, question, images=[image]) for one in (shared, plain))
        assert answer["value"] == colour
        assert answer["distribution"] == pytest.approx(alone["distribution"], abs=1e-3)
    with pytest.raises(RowError, match="the head was fitted on images"):
        shared.decide("A red circle.", question)


def test_a_part_that_was_read_is_let_go(tmp_path):
    pq.write_table(pa.table({"picture": [bytes(1 << 20)]}), file := tmp_path / "rows.parquet")
    task = ScoreTask(image_column="picture", template="What?", candidates=SHAPES)
    manifest = SimpleNamespace(rows_of=lambda part: range(1))
    read, ticket = (
        PartReader(scan_inputs(parse_location(str(file)), task), manifest),
        pa.table({"part": [0]}),
    )
    assert read(ticket).nbytes > 1 << 20
    before = pa.total_allocated_bytes()
    read(ticket)
    assert pa.total_allocated_bytes() - before < 1 << 20


def test_a_root_that_is_no_folder_is_refused(seeing):
    with pytest.raises(UsageError, match="--image-root"):
        seeing.score("What?", ["a"], images=[draw(0)[0]], image_root="/no/such")


def test_the_real_smolvlm_reads_an_image_as_its_own_forward_does():
    """The figures are from transformers' own processor and forward, in float32."""
    name, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
    found = Scorer(name, processor_options=options).score(
        "What colour is it?", ["Red", "Blue"], images=[draw(0)[0]]
    )
    assert [score.log_prob for score in found] == near([-0.5973, -5.2460])
