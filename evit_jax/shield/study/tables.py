"""A comparison's figures as tables of text, for the page and the terminal alike."""

from typing import Any, NamedTuple


class Table(NamedTuple):
    title: str
    note: str
    head: list[str]
    rows: list[list[str]]

    def text(self) -> str:
        lines = [self.head, *self.rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        aligned = ([line[0].ljust(widths[0]), *map(str.rjust, line[1:], widths[1:])] for line in lines)
        return "\n".join([self.title, *map("  ".join, aligned)])


def main_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            *_cells(found, ".1%", "rank_1", "rank_1_worst_key", "eer"),
            *_cells(found, ".2f", "linkability"),
            *_cells(found.get("inversion", {}), ".2f", "cosine"),
            *_cells(found.get("inversion", {}), ".0%", "identified"),
        ]
        for name, found in results["protections"].items()
    ]
    note = (
        "Rank-1 is leave-one-out identification, and EER the rate at which false matches and false "
        "non-matches are equal. PolyProtect has one key for all unless the row says otherwise. Rank-1, "
        "leakage and inversion are then means over m keys; EER and the rows under CKKS are for the first. "
        "Hashing a query with the true identity's key presumes the answer. Linkability (D_sys) is 0 when "
        "templates under different keys cannot be linked, and 1 when they always can. Inversion is with "
        "the PolyProtect key known: the cosine of the recovered and the true centred embedding, and how "
        "often the recovered one finds its identity."
    )
    head = ["Protection", "Rank-1", "Worst key", "EER", "Linkability", "Inverted cosine", "Identified"]
    return Table("Recognition, linkability and inversion", note, head, rows)


def leakage_tables(results: dict[str, Any]) -> list[Table]:
    tables = []
    for attribute, baseline in results["protections"]["None"]["attributes"].items():
        rows = [
            [
                name,
                *_cells(leak, ".1%", "balanced_accuracy"),
                *_cells(leak, ".3f", "auc"),
                *_cells(leak, ".1%", "accuracy", "majority_rate"),
                *_cells(leak, ".3f", "privacy_gain", "suppression_rate"),
            ]
            for name, found in results["protections"].items()
            if (leak := found.get("attributes", {}).get(attribute))
        ]
        note = (
            f"Guessing gives a balanced accuracy of {baseline['chance']:.1%} and an AUC of 0.5. Privacy "
            "Gain and Suppression Rate are of balanced accuracy. The CKKS row is the paper's classifier on "
            "the bytes of a sample of ciphertexts: a check for blunders, and no evidence of security."
        )
        head = ["Protection", "Balanced", "AUC", "Accuracy", "Majority", "Privacy Gain", "Suppression Rate"]
        tables.append(Table(f"Leakage of {attribute}", note, head, rows))
    return tables


def encryption_table(results: dict[str, Any]) -> Table:
    rows = [
        [
            name,
            str(found["encrypted_queries"]),
            *_cells(found, ".1e", "largest_error", "polynomial_error"),
            *_cells(found, "d", "refused"),
        ]
        for name, found in results["protections"].items()
        if "largest_error" in found
    ]
    note = (
        "Above, accuracy under CKKS is from each scheme's formula, computed in the clear. The tested rows "
        "were also really enrolled and searched. CKKS error is the largest gap between a revealed score "
        "and the formula's, and polynomial error that between the paper's formula and the cosine. A "
        "refused row lies outside the polynomial's range, and counts as a miss."
    )
    head = ["Protection", "Queries run", "CKKS error", "Polynomial error", "Refused rows"]
    return Table("Encrypted runs", note, head, rows)


def time_table(results: dict[str, Any]) -> Table:
    rows = [
        [stage, f"{ms:,.0f}" if ms >= 100 else f"{ms:.3g}"] for stage, ms in results["milliseconds"].items()
    ]
    note = "From this one run. Times are for one embedding, of a batch, unless the row says otherwise."
    return Table("Time of each stage", note, ["Stage", "Milliseconds"], rows)


def _cells(values: dict[str, Any], style: str, *names: str) -> list[str]:
    return ["-" if values.get(name) is None else format(values[name], style) for name in names]
