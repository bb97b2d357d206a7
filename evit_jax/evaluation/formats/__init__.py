"""The formats of an embeddings file, a module each.

Each has `write(path, batches, dim, note)`, which counts the rows; `read(path)`, which gives the ids, the
vectors and the note; and `is_ours(path)`, which says whether a release of this project wrote the file.
"""

import numpy as np

FORMAT_VERSION = 1
METADATA_KEY = "evit_embeddings"

#: Ids, and their vectors as contiguous float32.
Rows = tuple[list[str], np.ndarray]
