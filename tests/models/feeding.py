import numpy as np

from ingle.backends.protocol import Feed


def logits_of(runner, tokens, sequence=None, chunk=64):
    """A row for each token."""
    sequence = sequence or runner.create({})
    chunks = [tokens[start : start + chunk] for start in range(0, len(tokens), chunk)]
    return np.concatenate([runner.step([Feed(sequence, part, len(part))]).copy() for part in chunks])
