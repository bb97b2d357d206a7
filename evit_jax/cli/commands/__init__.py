"""One module for each command, with `add_arguments(parser)` and `run(args)`."""

GROUPS = {
    "for the owner, who holds the key": (
        "keygen encrypt verify decrypt list share rekey search browse duplicates audit"
    ),
    "for keeping an archive on a server, which needs no key": "push pull trash",
    "for the server, which needs no key": "index serve inspect",
    "for training, which needs no key": "split extract plan train experiment launch status",
    "for using embeddings elsewhere": "embed evaluate export shield",
    "for trying and comparing": "demo baseline",
}
# What `evit launch` runs. A scheduler must be able to tell their mistakes from outages.
LAUNCHED = ("encrypt", "extract", "train", "experiment", "embed", "evaluate")
