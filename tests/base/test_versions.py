import itertools

import pytest

from evit_base.versions import Copy, Verdict, decide

A, B, C = Copy("a"), Copy("b"), Copy("c")
GONE = Copy("gone", deleted=True)


@pytest.mark.parametrize(
    ("ours", "theirs", "agreed", "verdict"),
    [
        (A, A, [], Verdict.EQUAL),
        (A, A, ["a", "b"], Verdict.EQUAL),
        (None, GONE, ["a"], Verdict.EQUAL),
        (Copy("other", deleted=True), GONE, [], Verdict.EQUAL),
        (A, None, [], Verdict.OURS),
        (A, None, ["a", "b"], Verdict.OURS),
        (A, B, ["a", "b"], Verdict.OURS_WENT_BACK),
        (A, GONE, ["a", "gone"], Verdict.OURS_WENT_BACK),
        (C, B, ["a", "b"], Verdict.OURS),
        (C, A, ["a", "b", "a"], Verdict.OURS),
        (GONE, A._replace(sealed=True), ["a"], Verdict.OURS),
        (B._replace(search_only=True), GONE, ["a", "gone"], Verdict.OURS),
        (A, B, [], Verdict.UNRELATED),
        (A, GONE, [], Verdict.UNRELATED),
        (B, C, ["a"], Verdict.UNRELATED),
        (B, GONE, ["a"], Verdict.UNRELATED),
        (A, C, ["a", "b"], Verdict.UNRELATED),
        (B._replace(search_only=True), A, ["a"], Verdict.DROPS_ORIGINAL),
        (B, A._replace(search_only=True), ["a"], Verdict.OURS),
        (B, A._replace(sealed=True), ["a"], Verdict.UNSEALS),
        (B._replace(sealed=True), A, ["a"], Verdict.OURS),
        (A, A._replace(damaged=True), [], Verdict.OURS),
        (A._replace(damaged=True), A._replace(damaged=True), ["a"], Verdict.DAMAGED),
        (A._replace(damaged=True), None, [], Verdict.DAMAGED),
        (B._replace(damaged=True), A, ["a"], Verdict.DAMAGED),
    ],
)
def test_the_rule(ours, theirs, agreed, verdict):
    assert decide(ours, theirs, agreed) is verdict


def test_the_rule_favours_neither_side():
    pairs = [(Verdict.OURS, Verdict.THEIRS), (Verdict.OURS_WENT_BACK, Verdict.THEIRS_WENT_BACK)]
    mirror = dict(pairs) | {second: first for first, second in pairs}
    kinds = [{}, {"sealed": True}, {"search_only": True}]
    files = [
        Copy(v, damaged=bad, **kind) for v, kind in zip("abc", kinds, strict=True) for bad in (False, True)
    ]
    histories = [list(h) for n in range(3) for h in itertools.permutations(["a", "b", "c", "gone"], n)]
    for ours, theirs, agreed in itertools.product(*[[None, GONE, *files]] * 2, histories):
        verdict = decide(ours, theirs, agreed)
        assert decide(theirs, ours, agreed) is mirror.get(verdict, verdict)
