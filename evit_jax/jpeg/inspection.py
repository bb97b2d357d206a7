"""What anyone can read from a cipher file without a key."""

from pathlib import Path

from evit_jax.errors import EvitError
from evit_jax.jpeg.folder import refuse_address
from evit_jax.jpeg.header import TAG_BYTES, check_markers, read_cipher_jpeg, read_header

Facts = dict[str, str | int | float | bool]

_OF_A_RENDITION = ("quality", "width", "height", "jpeg_bytes")


def inspect_file(path: str | Path) -> Facts:
    """The header's fields, and a summary of the features. Only a key can tell whether the file is genuine.

    A sealed file has no rendition, and so none of the facts about one.
    """
    refuse_address(path)
    if not Path(path).is_file():
        raise EvitError(f"{path}: not a file; give one cipher file")
    try:
        header = read_header(jpeg := read_cipher_jpeg(path))
        check_markers(header, jpeg)
        features = {} if header.is_sealed else _feature_facts(jpeg)
    except EvitError as error:
        raise EvitError(f"{path}: {error}") from None
    facts: Facts = {
        "version": header.version,
        "scheme": header.scheme,
        "quality": header.quality,
        "width": header.size[0],
        "height": header.size[1],
        "search_only": header.search_only,
        "is_view": header.is_view,
        "key_fingerprint": header.fingerprint.hex(),
        "nonce": header.nonce.hex(),
        "file_bytes": Path(path).stat().st_size,
        "jpeg_bytes": header.jpeg_length,
        "padded_record_bytes": header.record_seal_length - TAG_BYTES,
        "padded_original_bytes": max(header.original_seal_length - TAG_BYTES, 0),
    }
    if header.is_sealed:
        return {name: value for name, value in facts.items() if name not in _OF_A_RENDITION}
    return facts | features


def _feature_facts(jpeg: bytes) -> Facts:
    # Numba takes half a second to load, which a sealed file can do without.
    from evit_jax.jpeg.walker import read_features

    lengths, huffman = read_features(jpeg)
    return {
        "blocks": len(lengths),
        "huffman_codes": int(huffman.sum()),
        "mean_luma_vli_bits": round(float(lengths[:, :64].mean()), 3),
        "mean_chroma_vli_bits": round(float(lengths[:, 64:].mean()), 3),
    }
