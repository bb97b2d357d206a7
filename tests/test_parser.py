import argparse
import json
from pathlib import Path

import pytest

import evit_jax
from evit_jax.cli.main import build_parser

RELEASED = json.loads((Path(__file__).parent / "golden" / "released" / "commands.json").read_text())


def test_the_version_is_printed(evit):
    assert evit("--version")[:2] == (0, f"evit {evit_jax.__version__}\n")


def test_a_shortened_flag_is_announced(capsys):
    args = build_parser().parse_args(["embed", "--mod=m", "--batch", "2", "--", "--di", "out"])
    assert (args.model, args.batch_size, args.src) == ("m", 2, "--di")
    assert capsys.readouterr().err.count("warning: evit embed has no flag") == 2


def test_another_commands_flag_is_not_taken_for_a_longer_one_in_silence(evit):
    assert "--project, and takes it for --projection" in evit("shield", "compress", "--project", "p").err


@pytest.mark.parametrize(("word", "cure"), [("--keyl", "--keyless"), ("--d", "--dim or --dtype")])
def test_a_new_or_an_ambiguous_flag_must_be_whole(evit, word, cure):
    done = evit("search" if word == "--keyl" else "embed", "a", "b", word)
    assert (done.status, f"write {cure} in full" in done.err) == (2, True)


def test_released_flags_can_still_be_cut_to_any_start_that_was_theirs_alone():
    root = build_parser()
    for command, then in RELEASED.items():
        parser = root
        for name in command.split()[1:]:
            (children,) = (each for each in parser._actions if isinstance(each, argparse._SubParsersAction))
            parser = children.choices[name]
        flags = {flag for flag in then["flags"] if flag.startswith("--") and "=" not in flag}
        for flag in flags:
            for start in {flag[:end] for end in range(3, len(flag))} - {*parser._option_string_actions}:
                if sum(other.startswith(start) for other in flags) == 1:
                    assert parser._in_full(start) == flag
