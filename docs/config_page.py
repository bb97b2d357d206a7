"""Prints docs/config.md from the config's own fields. `make docs` runs it."""

import dataclasses
import json
from typing import Any, get_args

from evit_jax.models.encoder import ENCODERS
from evit_jax.settings import Section, limits
from evit_jax.shipped import shipped_folder
from evit_jax.training.config import Config, read_toml

OPENING = """# Configs

A config is a recipe, a line of hardware if you want one, and your `--set` options. `make docs` writes
this page from the code.

## Recipes

Each recipe in [`configs/`](../configs) opens with its command, its hardware, its run time and its
expected score. [Training](training.md) says which to choose. A TOML file of your own works wherever a
shipped name does. Its `base` names the config that it starts from: a shipped name, or a path relative to
the file.

```toml
base = "compact-arcface"
steps = 8000

[optimiser]
learning_rate = 2e-3
```

`--set optimiser.learning_rate=2e-3` does the same, and wins over the file. A wrong type, a value out of
range or an unknown field is refused by name. Changing `model.kind` drops the base's other `model`
fields, and setting `steps` drops its `epochs`.

A recipe's `[corrected]` table holds values that a new run gets. A workdir that was started without them
resumes as it was started.

## Hardware

Any recipe's name, or your file's, may end in a line of [`hardware.toml`](../configs/hardware.toml), as
`vit-arcface-8gpu` does. None has been tuned on its hardware.

| Ending | For | Batch |
|---|---|---|
| `-gpu` | One GPU of 24 GB or more | {gpu[batch_size]} |
| `-8gpu` | Eight GPUs | {8gpu[batch_size]} |
| `-tpu` | A TPU v4-32 slice | {tpu[batch_size]} |

Each line computes in bfloat16, and changes three more things with the batch:

- **Steps** shrink as the batch grows, so that the run sees as many images.
- **The learning rate** grows from the recipe's own batch: in proportion for SGD, and otherwise with
  the square root.
- **MoCo's queue** grows to four batches, if it was smaller.

A file's `[hardware]` table wins over these rules, and passes through `base` until a later file sets the
same field. The `vit-*` recipes use it to keep Muon's rate, and to read more blocks and more images than
a CPU can afford.

```toml
base = "vit-arcface"

[hardware]
any.model.blocks = 127  # on every line of hardware
8gpu.steps = 10000      # on this one
```

If a step does not fit in memory, raise `accumulate` or set `remat=true`, and resume.

## Fields

A file sets a field under its section, and an option as `--set SECTION.FIELD=VALUE`. The
[glossary](glossary.md) has the terms."""


def table(title: str, section: Any) -> str:
    lines = [f"### {title}", "", "| Field | Default | Values | Meaning |", "|---|---|---|---|"]
    for field in dataclasses.fields(section):
        if "doc" in field.metadata:
            if isinstance(field.default, bool | str):
                values = [f"`{choice}`" for choice in get_args(field.type)]
            else:
                values = list(limits(field))
            default = json.dumps(field.default).strip('"')
            lines.append(f"| `{field.name}` | `{default}` | {', '.join(values)} | {field.metadata['doc']} |")
    return "\n".join(lines)


def page() -> str:
    sections = [each for each in vars(Config()).values() if isinstance(each, Section)]
    tables = [table("At the top", Config)]
    tables += [table(f"`[{each.section}]`", each) for each in sections if each.section != "model"]
    tables += [table(f'`[model]` with `kind = "{kind}"`', ENCODERS[kind]) for kind in ENCODERS.built_in]
    return "\n\n".join([OPENING.format(**read_toml(shipped_folder("configs") / "hardware.toml")), *tables])


if __name__ == "__main__":
    print(page())
