from evit_jax.cipher.lockstep import in_lockstep
from evit_jax.cipher.report import DONE, FAILED, SKIPPED, Outcome
from evit_jax.errors import EvitError


def test_small_files_share_each_stage_and_large_ones_wait_for_none():
    stages = []

    def job(name):
        for stage in "12":
            stages.append(name + stage)
            if name == "bad":
                raise EvitError("no good")
            yield 1 << 30 if name == "large" else 1
        return Outcome(name, DONE, "")

    outcomes = in_lockstep(job, ["a", "large", "bad", Outcome("x", SKIPPED, ""), "b"])
    assert [each[:2] for each in outcomes] == [
        ("a", DONE),
        ("large", DONE),
        ("bad", FAILED),
        ("x", SKIPPED),
        ("b", DONE),
    ]
    assert stages == ["a1", "large1", "large2", "bad1", "b1", "a2", "b2"]
