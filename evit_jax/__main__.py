"""`python -m evit_jax`, the same as `evit`."""

from evit_jax.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
