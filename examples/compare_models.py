"""Score one frame with two models, and see where they part: compare_models.py [MODEL OTHER]"""

import sys
from pathlib import Path

import pandas as pd

from prefixscore import Scorer

models = sys.argv[1:] or ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"]
frame = pd.read_json(Path(__file__).with_name("questions.jsonl"), lines=True)

picks = pd.DataFrame({"ending": frame["prompt"].str[-30:]})
for model in models:
    scored = Scorer(model)(frame)
    picks[model] = scored["best_candidate"]
    print(f"{model}: {(scored['best'] == scored['gold']).mean():.0%} right")

differ = picks[picks[models[0]] != picks[models[1]]]
print(f"\nThey disagree on {len(differ)} of {len(frame)} rows:\n{differ.to_string()}")
