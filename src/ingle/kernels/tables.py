"""The int64 records through which a step's kernels learn what is in it, and the geometry of the attention cache."""

# A batch says how many rows some buffers hold. Matrix products go over its segments, each a run of rows that meets
# one matrix of a stack: a plain batch has one, and a batch sorted by expert has one for each expert in use.
BATCH_ROWS, BATCH_SEGMENTS, BATCH_HEADER = range(3)
SEGMENT_MATRIX, SEGMENT_START, SEGMENT_ROWS, SEGMENT_FIELDS = range(4)

# A step is a header and then a record for each feed.
# STEP_FRESH is the address of STEP_FRESH_PAGES huge pages of the cache that this step is the first to use.
STEP_FEEDS, STEP_LOGITS, STEP_FRESH, STEP_FRESH_PAGES, STEP_HEADER = range(5)
(
    FEED_ROW,  # its first row in the step
    FEED_TOKENS,
    FEED_POSITION,  # of its first token
    FEED_OUTPUTS,
    FEED_FULL_PAGES,  # the address of its pages' addresses, for layers that see the whole context
    FEED_WINDOW_PAGES,  # the same for windowed layers; pages behind the window are 0
    FEED_DRAFT,
    FEED_STATES,  # the address of these addresses: recurrent state to read (0: none yet), then to write after each
    #               of the last FEED_DRAFT + 1 tokens. The first two may be the same
    FEED_ADAPTERS,  # the address of a float32 scale for each adapter
    FEED_FIELDS,
) = range(10)

# A task is some rows of one feed against some spans of its context. It leaves a partial result for each row in the
# row's slot number TASK_PART.
TASK_FEED, TASK_ROW, TASK_TOKENS, TASK_FIRST_SPAN, TASK_LAST_SPAN, TASK_PART, TASK_FIELDS = range(7)

PAGE = 64  # tokens
SPAN = 256  # tokens under one softmax. Spans start at fixed positions, so results do not depend on the tasks
TASK_MAX_TOKENS = 24
QUERY_BLOCK = 48  # queries whose scores are held at once
SPARE_SLOTS = 1024  # for giving each span of a short feed its own task
SLOT_TAIL = 16  # floats after a partial result's values: the greatest score, the sum of weights, and padding


def page_bytes(key_size: int, padded_value_size: int) -> int:
    """Of one head in one page: a scale for each key and each value, then int16 keys, then int16 values."""
    return PAGE * (8 + 2 * key_size + 2 * padded_value_size)
