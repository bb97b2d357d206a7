"""The encoder as ONNX or StableHLO, for programs that do not have this package."""

import dataclasses
import os
from pathlib import Path

import jax
import numpy as np

from evit_base.errors import require_extra
from evit_base.locations import locate
from evit_base.outputs import check_output, replace_file, start_of
from evit_jax.models.saved import load_model, model_files
from input_pipeline.records import BLOCKS, HUFFMAN, LENGTHS

PLATFORMS = ("cpu", "cuda", "tpu")
_MLIR_MAGIC = b"ML\xefR"
_PRODUCER = "evit-jax encoder"


def export_encoder(
    out: str | Path, model: str | Path | None = None, dim: int | None = None
) -> jax.export.Exported:
    """Writes a model, weights included, and returns its function as JAX exports it.

    A name that ends in `.onnx` gets ONNX. Any other gets StableHLO, which `jax.export.deserialize` reads.

    The function takes `lengths`, uint8 [batch, 384, 128], and `huffman`, int32 [batch, 522], for any
    batch size, and gives unit vectors, float32 [batch, dim].

    Args:
        out: The file to write.
        model: A workdir, a saved model or `histogram`; None is the default model.
        dim: A size that the model was trained for; None is the full width.
    """
    if as_onnx := Path(out).suffix.lower() == ".onnx":
        # ONNX Runtime, which tries the file out, would otherwise report its use to its makers.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        require_extra("onnx", "onnx", "onnxruntime")
    check_output(locate(out), model_files(model), _is_export, "is not an exported encoder")
    encoder = load_model(model)
    encoder = dataclasses.replace(encoder, config=encoder.config.portable)
    width = encoder.check_dim(dim)

    # Mapped over single images, so that no encoder has to cope with a symbolic size.
    @jax.vmap
    def embed(lengths: jax.Array, huffman: jax.Array) -> jax.Array:
        return encoder.embed(encoder.variables, lengths[None], huffman[None], dim=width)[0]

    (batch,) = jax.export.symbolic_shape("batch")
    inputs = {
        "lengths": jax.ShapeDtypeStruct((batch, BLOCKS, LENGTHS), np.uint8),
        "huffman": jax.ShapeDtypeStruct((batch, HUFFMAN), np.int32),
    }
    exported = jax.export.export(jax.jit(embed), platforms=PLATFORMS)(*inputs.values())
    if as_onnx:
        from evit_jax.evaluation.onnx_rules import onnx_bytes

        replace_file(out, onnx_bytes(encoder, embed, inputs, _PRODUCER))
    else:
        replace_file(out, bytes(exported.serialize()))
    return exported


def _is_export(path: Path) -> bool:
    """Neither ending proves anything: other people's models have them too."""
    if _MLIR_MAGIC not in (start := start_of(path)):
        return _PRODUCER.encode() in start[:32]
    try:
        inputs = jax.export.deserialize(bytearray(path.read_bytes())).in_avals
    except OSError:
        raise
    except Exception:  # FlatBuffers checks nothing, so other bytes fail in any way.
        return False
    return [each.shape[1:] for each in inputs] == [(BLOCKS, LENGTHS), (HUFFMAN,)]
