"""The sample baseline is measured once, before any part, so that all parts subtract the same."""

import gc
from dataclasses import replace

from prefixscore._batch.executor import Executor
from prefixscore._batch.stages import Plan, read_receipt
from prefixscore._batch.store.output import MANIFEST
from prefixscore._inputs.scan import Inputs
from prefixscore._labels.asking.baseline import SAMPLE
from prefixscore._labels.asking.sampled import MOST_ROWS, SampledTotals, label_means
from prefixscore._labels.asking.task import AskingTask


def with_sample_baseline(plan: Plan, inputs: Inputs, executor: Executor) -> Plan:
    """`inputs` is in its own order, so that sorting the rows does not change the sample."""
    task, manifest = plan.task, plan.manifest
    if not (isinstance(task, AskingTask) and task.baseline == SAMPLE):
        return plan
    if not manifest.baseline:
        sample = inputs.sampled(MOST_ROWS, f"baseline {task.seed}")
        one_part = replace(manifest, rows_per_part=sample.rows)
        measuring = replace(plan, inputs=sample, manifest=one_part, task=SampledTotals.of(task))
        (_, totals), *_ = map(read_receipt, executor.run(measuring, [0]))
        gc.collect()  # the job's own model may not fit beside that one
        means = label_means(totals.tally, (f"{c} in {row}" for c, row in totals.examples.items()))
        manifest = replace(plan.output.settle_dtype(), baseline=means)
        plan.output.write(MANIFEST, manifest.to_json())
    return replace(plan, manifest=manifest, task=task.with_means(manifest.baseline))
