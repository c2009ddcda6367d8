import pytest


@pytest.fixture
def score(cli, tiny_model, tmp_path):
    """Runs `score --no-ray` into tmp_path/out."""

    def run(source, *flags, output=tmp_path / "out", model=tiny_model):
        return cli("score", source, output, "--model", model, "--no-ray", *flags)

    return run
