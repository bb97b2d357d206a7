"""Length sequences and Huffman counts, read from cipher JPEGs without a key."""
