import evit_jax


def test_the_version_is_printed(evit):
    assert evit("--version")[:2] == (0, f"evit {evit_jax.__version__}\n")


def test_a_shortened_flag_is_refused_by_name(evit):
    done = evit("embed", "features.npz", "vectors.npz", "--batch", "2")
    assert (done.status, "--batch" in done.err, done.err.count("\n")) == (2, True, 1)
