"""Our SigLIP and DINOv2 against `transformers`, from the picture or the text to the vector."""

import numpy as np
import pytest

from evit_jax.models.pretrained import load_pretrained
from evit_jax.models.pretrained.published import cached_folder

MODELS = [
    "tiny_dinov2",
    "tiny_siglip",
    pytest.param("dinov2", marks=pytest.mark.thorough),
    pytest.param("siglip", marks=pytest.mark.slow),
]
SIZES = [(240, 160), (301, 457), (97, 31)]
TEXTS = ["A dog,  on a\tBEACH!", "2 cats' café – 雪", "red flowers at night " * 30]  # noqa: RUF001


@pytest.fixture
def folder(request):
    if request.param.startswith("tiny"):
        return request.getfixturevalue(request.param)
    return cached_folder(request.param) or pytest.skip(f"{request.param} has not been downloaded")


@pytest.mark.parametrize("folder", MODELS, indirect=True)
def test_pictures_and_words_match_transformers(folder, make_photo):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    ours, theirs = load_pretrained(folder, batch_size=1), transformers.AutoModel.from_pretrained(folder)
    kind = transformers.SiglipImageProcessorPil if ours.reads_words else transformers.BitImageProcessorPil

    def check(found, tower, inputs):
        with torch.inference_mode():
            expected = torch.nn.functional.normalize(tower(inputs).pooler_output).numpy()
        assert np.linalg.norm(np.concatenate(found) - expected, axis=1).max() < 1e-4
        assert np.linalg.norm(expected[0] - expected[1]) > 0.1

    pictures = [make_photo(index, size=size) for index, size in enumerate(SIZES)]
    pixels = kind.from_pretrained(folder)(pictures, return_tensors="pt").pixel_values
    found = [ours.embed_pixels(ours.prepare(picture)[None]) for picture in pictures]
    check(found, getattr(theirs, "vision_model", theirs), pixels)
    if ours.reads_words:
        tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"))
        ids = tokenizer(TEXTS, padding="max_length", truncation=True, return_tensors="pt").input_ids
        check([ours.embed_words([text]) for text in TEXTS], theirs.text_model, ids)
