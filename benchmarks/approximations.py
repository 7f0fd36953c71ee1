"""What each way of embedding faster costs in accuracy, on the field tasks and Office-31.

python -m benchmarks.approximations DATA [--write docs/benchmarks.md]
"""

import numpy as np
import torch

from benchmarks.accuracy import table_parser, write_into
from benchmarks.cases import Case, Embedding, logistic_regression, truth_of
from benchmarks.suites import Data
from benchmarks.tasks import Task
from benchmarks.timing import markdown_table
from benchmarks.trials import Laboratory

EXACT = Embedding(int8=False)
ROWS = {
    "Floating point": EXACT,
    "int8, the default": Embedding(),
    "int8, `--image-size 196`": Embedding(image_size=196),
}


def figures(task: Task, embedding: Embedding) -> list[float]:
    cases = [Case.of(task, names, embedding) for names in (True, False)]
    features, truth = embedding.by_backbone(task), truth_of(task)
    exact = EXACT.by_backbone(task)
    probed = logistic_regression(features[::2], truth[::2], features[1::2])
    taught_exactly = logistic_regression(exact[::2], truth[::2], torch.cat([exact, features]))
    on_exact, on_these = (labels[1::2] for labels in taught_exactly.chunk(2))
    return [
        *(case.accuracy(case.weigh()[0].scores) for case in cases),
        100 * (probed == truth[1::2]).float().mean().item(),
        100 * (on_exact == on_these).float().mean().item(),
    ]


def main() -> None:
    options = table_parser(__doc__).parse_args()
    data, lines = Data(options.data, Laboratory(options.work)), []
    for label, embedding in ROWS.items():
        means = np.mean([figures(task, embedding) for task in data.field + data.closed], axis=0)
        lines.append([label, *(f"{mean:.2f}" for mean in means)])
    header = ["Features", "Label model", "With `--no-names`", "Linear probe", "Same label"]
    print(content := markdown_table(header, lines))
    if options.write:
        write_into(options.write, "approximations", content)


if __name__ == "__main__":
    main()
