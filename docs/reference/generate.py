"""Writes the pages of this folder from the source. `make docs` runs it, and a test compares its text.

The text is the same on every version of Python, since none of it is formatted by argparse or `inspect`.
"""

import ast
import dataclasses
import json
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

import evit_jax
from evit_jax.cli.arguments import Arg, Command, OneOf
from evit_jax.cli.main import COMMANDS
from evit_jax.models.encoder import ENCODERS
from evit_jax.settings import Section, limits
from evit_jax.training.config import Config, read_toml

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
NOTICE = "<!-- Written by `make docs`. Edit the source or generate.py, not this page. -->"

#: The public API: for each part of the page, the names of each module.
API = {
    "Encrypt photos": {
        "evit_jax.cipher.keys": "generate_key load_key",
        "evit_jax.cipher.batch": "encrypt_tree Options decrypt_tree Workers",
        "evit_jax.cipher.codec": "encrypt_bytes encrypt_query decrypt_bytes",
        "evit_jax.jpeg.rendition": "decode resize",
        "evit_jax.audit.audit": "audit",
        "evit_jax.audit.page": "write_audit_page",
    },
    "Labels and features": {
        "input_pipeline.labels": "read_labels Meanings",
        "input_pipeline.splitting": "split_labels",
        "input_pipeline.corel10k": "split_corel10k",
        "evit_jax.features.extract": "extract",
        "evit_jax.features.source": "stream_features",
        "input_pipeline.store": "open_features",
        "input_pipeline.tf_data": "dataset",
        "input_pipeline.sampler": "batch_positions host_slice padded_batches",
    },
    "Train": {
        "evit_jax.training.config": "read_config",
        "evit_jax.training.loop": "train",
        "evit_jax.experiments.plan": "plan",
        "evit_jax.experiments.experiment": "run_experiment",
    },
    "Models": {
        "evit_jax.models.saved": "load_model save_model",
        "evit_jax.models.model": "create_model Model Model.module Model.embed Model.embed_images "
        "Model.activations",
        "evit_jax.models.pretrained": "load_pretrained",
    },
    "Embed and score": {
        "evit_jax.evaluation.embed": "embed",
        "evit_jax.evaluation.files": "read_embeddings",
        "evit_jax.client.query_vector": "embed_originals query_vector QueryEncoder",
        "evit_jax.evaluation.evaluate": "evaluate load_runs",
        "evit_jax.evaluation.summary": "summarise",
        "evit_jax.evaluation.metrics": "measure",
        "evit_jax.evaluation.export": "export_encoder",
        "evit_jax.baseline.extract": "extract_features",
    },
    "Losses and plug-ins": {
        "evit_jax.objectives.arcface": "arcface_loss arcface_logits",
        "evit_jax.objectives.moco": "info_nce",
        "evit_jax.objectives.distil": "cosine_loss",
        "evit_jax.objectives.objective": "ObjectiveConfig ObjectiveConfig.loss ObjectiveConfig.example_loss",
        "evit_jax.objectives.augment": "AugmentConfig AugmentConfig.alter",
        "evit_jax.models.encoder": "EncoderConfig EncoderConfig.build",
        "evit_jax.settings": "setting",
    },
    "Keep and search an archive": {
        "evit_jax.client.push": "push",
        "evit_jax.client.pull": "pull",
        "evit_jax.client.trash": "open_trash",
        "evit_jax.client.rekey": "rekey",
        "evit_jax.client.search": "search",
        "evit_jax.client.results": "open_results",
        "evit_jax.client.browse.listen": "browse",
        "evit_jax.search.update": "update_index",
        "evit_jax.search.index": "Index Index.open Index.search Index.nearest Index.add Index.follow",
        "evit_jax.search.model_change": "change_model",
        "evit_jax.client.sealed.update": "update_sealed_index",
        "evit_jax.client.sealed.index": "open_sealed SealedIndex SealedIndex.by_words SealedIndex.by_photo "
        "SealedIndex.describe SealedIndex.duplicates Filter",
    },
    "Search encrypted embeddings": {
        "evit_jax.shield.keys": "generate_keys load_keys",
        "evit_jax.shield.vectors": "as_vectors",
        "evit_jax.shield.sources": "sealed_vectors",
        "evit_jax.shield.enrolment": "enroll remove",
        "evit_jax.shield.queries": "encrypt_queries",
        "evit_jax.shield.matching": "match",
        "evit_jax.shield.scores": "reveal",
        "evit_jax.shield.remote": "search",
        "evit_jax.shield.hosts": "open_host",
        "evit_jax.shield.photos": "PhotoGallery PhotoGallery.by_words PhotoGallery.by_photo",
        "evit_jax.shield.transforms": "compress hash_embeddings",
        "evit_jax.shield.study.comparison": "evaluate",
        "evit_jax.shield.rivals": "laplace_noise NegativeRecognition shuffle_units match_units",
    },
    "Errors": {"evit_base.errors": "EvitError"},
}

CONFIGS = """# Configs

A config holds every setting of a training run. You name one, and may change its fields with `--set`.

## Files

Each config in [`configs/`](../../configs) opens with its command, its hardware, its run time and its
expected score. [Training](../training.md) says which to choose. A TOML file of your own works wherever one
of those names does. Its `base` names the config that it starts from, by name or by a path relative to the
file.

```toml
base = "compact-arcface"
steps = 8000

[optimiser]
learning_rate = 2e-3
```

`--set optimiser.learning_rate=2e-3` makes the same change, and wins over the file. Changing `model.kind`
drops the base's other `model` fields, and setting `steps` drops its `epochs`.

A config's `[corrected]` table holds values that only a new run gets. A workdir that was started without
them resumes as it was started.

## Hardware

Add one of these endings to a config's name, as in `vit-arcface-8gpu`, to adapt it to an accelerator. They
come from [`hardware.toml`](../../configs/hardware.toml), and none has been tuned on its hardware.

| Ending | For | Batch |
|---|---|---|
| `-gpu` | One GPU of 24 GB or more | {gpu[batch_size]} |
| `-8gpu` | Eight GPUs | {8gpu[batch_size]} |
| `-tpu` | A TPU v4-32 slice | {tpu[batch_size]} |

Each of them computes in bfloat16, and changes three more things with the batch:

- **Steps** shrink as the batch grows, so that the run sees as many images.
- **The learning rate** grows in proportion to the batch for SGD, and with its square root otherwise.
- **MoCo's queue** grows to four batches, if it was smaller.

A file's `[hardware]` table wins over these rules. It is inherited through `base` until a later file sets
the same field. The `vit-*` configs use it to keep the Muon optimiser's learning rate, and to read more
blocks and more images than a CPU can afford.

```toml
base = "vit-arcface"

[hardware]
any.model.blocks = 127  # with any ending
8gpu.steps = 10000      # with -8gpu only
```

If a step does not fit in memory, raise `accumulate` or set `remat=true`, and resume.

## Fields

A file sets a field under its section, and the command line sets it as `--set SECTION.FIELD=VALUE`. The
[glossary](../glossary.md) explains the terms."""


def table(*rows: tuple[str, ...]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def config_page() -> Iterator[str]:
    yield CONFIGS.format(**read_toml(ROOT / "configs" / "hardware.toml"))
    sections = [each for each in vars(Config()).values() if isinstance(each, Section)]
    titled: dict[str, Any] = {"At the top": Config}
    titled |= {f"`[{each.section}]`": each for each in sections if each.section != "model"}
    titled |= {f'`[model]` with `kind = "{kind}"`': ENCODERS[kind] for kind in ENCODERS.built_in}
    for title, section in titled.items():
        rows = [field_row(field) for field in dataclasses.fields(section) if "doc" in field.metadata]
        yield f"### {title}"
        yield table(("Field", "Default", "Values", "Meaning"), *rows)


def field_row(field: dataclasses.Field) -> tuple[str, ...]:
    is_choice = isinstance(field.default, bool | str)
    values = [f"`{choice}`" for choice in get_args(field.type)] if is_choice else limits(field)
    default = json.dumps(field.default).strip('"')
    return f"`{field.name}`", f"`{default}`", ", ".join(values), field.metadata["doc"]


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "`evit COMMAND --help` prints the same text. An option's name must be written in full."
    for title, commands in COMMANDS.items():
        yield f"- **{title}:** " + ", ".join(f"[{each.name}](#evit-{each.name})" for each in commands)
    for title, commands in COMMANDS.items():
        yield f"## {title}"
        for each in commands:
            yield from command_entry("evit", each)


def command_entry(parent: str, command: Command) -> Iterator[str]:
    name, needed, rows = f"{parent} {command.name}", [], []
    for part in command.arguments:
        arguments = (part,) if isinstance(part, Arg) else part.arguments
        for each in arguments:
            spelling = each.spelling + "..." * (each.settings.get("nargs") in ("+", "*"))
            if not spelling.startswith("-") or each.settings.get("required"):
                needed.append(f"[{spelling}]" if each.settings.get("nargs") in ("?", "*") else spelling)
            elif "choices" in each.settings and " " not in spelling:
                spelling = f"{each.spelling} " + "|".join(map(str, each.settings["choices"]))
            rivals = [other.spelling.split()[0] for other in arguments if other is not each]
            note = f" (not with {', '.join(rivals)})" if isinstance(part, OneOf) else ""
            rows.append((f"`{spelling}`", each.help + note))
    yield f"### {name}"
    yield f"```\n{' '.join([name, *needed])} {'COMMAND ...' if command.subcommands else '[OPTIONS]'}\n```"
    yield command.description
    if rows:
        yield table(("Argument", "Meaning"), *rows)
    for each in command.subcommands:
        yield from command_entry(name, each)


def api_page() -> Iterator[str]:
    yield "# Python API"
    yield "These names are public, with the others that the manual shows. Any other may change in a release."
    for title, modules in API.items():
        yield f"## {title}"
        for module, names in modules.items():
            for name in names.split():
                yield from api_entry(module, name)


def api_entry(module: str, name: str) -> Iterator[str]:
    first, _, member = name.partition(".")
    path, node = definition(module, first)
    if member:
        node = next(each for each in node.body if getattr(each, "name", None) == member)
    lines = path.read_text("utf-8").splitlines()
    start = min(each.lineno for each in (node, *node.decorator_list)) - 1
    if isinstance(node, ast.ClassDef):
        fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
        shown = lines[start : node.lineno]
        shown += [line for each in fields for line in lines[each.lineno - 1 : each.end_lineno]]
    else:
        shown = lines[start : node.body[0].lineno - 1]
    is_at_top = first == "EvitError" or module == f"evit_jax.{evit_jax._HOMES.get(first)}"
    imported = "" if member else f"from {'evit_jax' if is_at_top else module} import {first}\n\n"
    signature = textwrap.dedent("\n".join(shown)).removesuffix(":")
    yield f"### {name}"
    yield f"```py\n{imported}{signature}\n```"
    if text := ast.get_docstring(node):
        text = re.sub(r"^(Args|Attributes|Returns):$", r"\1:\n", text, flags=re.MULTILINE)
        text = re.sub(r"^ {4}(\w[\w, ]*): ", r"- `\1`: ", text, flags=re.MULTILINE)
        yield re.sub(r"^ {4,}", "  ", text, flags=re.MULTILINE)


def definition(module: str, name: str) -> tuple[Path, Any]:
    """Where a name is defined, found without importing the module and the libraries that it needs."""
    stem = ROOT.joinpath(*module.split("."))
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    for node in ast.parse(path.read_text("utf-8")).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name:
            return path, node
        if isinstance(node, ast.ImportFrom) and name in [each.name for each in node.names]:
            return definition(str(node.module), name)
    raise LookupError(f"{module} has no {name}: correct API in {__file__}")


def pages() -> dict[str, str]:
    """Each page's text, by its file's name."""
    parts = {"commands.md": commands_page(), "api.md": api_page(), "config.md": config_page()}
    return {name: "\n\n".join([NOTICE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (HERE / name).write_text(text, "utf-8")
