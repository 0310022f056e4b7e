"""The C header of an exported model."""

import json
import re
from collections.abc import Sequence
from enum import IntEnum

from tilewright.runtime.program import Manifest

MARK = "/* Written by Tilewright."
# With these, a function would take the name of one in the C library.
_TAKEN = frozenset("cnd epoll io memfd mtx pthread sem thrd timer timerfd tss tw".split())


class Status(IntEnum):
    OK = 0
    BAD_ARGUMENT = 1
    NO_MEMORY = 2
    UNSUPPORTED_PROCESSOR = 3
    BAD_SIZES = 4
    BAD_DATA = 5


def c_name(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return f"model_{name}" if name in _TAKEN or not name[:1].isalpha() else name


_HEADER = """\
{mark} Link with the library, and with -lm -lpthread if that is static.
{summary}
 */
#ifndef TILEWRIGHT_{NAME}_H
#define TILEWRIGHT_{NAME}_H

#include <stdint.h>

#ifndef TILEWRIGHT_TYPES_1
#define TILEWRIGHT_TYPES_1
enum {{ {statuses} }};

typedef struct {{
    const char *name;
    const char *dtype;    /* as NumPy calls it */
    int64_t item_bytes;
    int64_t rank;
    const int64_t *shape; /* -1 for a size that is not fixed */
    int64_t is_late;      /* an output whose size comes from data */
}} tw_tensor;
#endif

#ifdef __cplusplus
extern "C" {{
#endif

enum {{ {NAME}_INPUTS = {inputs}, {NAME}_OUTPUTS = {outputs}, {NAME}_SIZES = {sizes} }};

/* The memory and threads of one call at a time. */
typedef struct {name}_context {name}_context;

/* Each gives NULL past the last one. */
const tw_tensor *{name}_input(int index);
const tw_tensor *{name}_output(int index);
const char *{name}_size_name(int index);

/* With 0 threads, it takes one for each processor that this process may use. */
int {name}_create(int threads, {name}_context **context);
void {name}_destroy({name}_context *context);

/* Gives a value to each symbolic size, for all later runs. A model without any needs no call. */
int {name}_set_sizes({name}_context *context, const int64_t *sizes);

/* Each writes `rank` sizes. A late output has them only after a run. */
int {name}_input_shape({name}_context *context, int index, int64_t *shape);
int {name}_output_shape({name}_context *context, int index, int64_t *shape);

/* Tensors are dense and row-major, and no output may overlap another tensor. For a late output,
   the run stores a pointer in `outputs`, which is good until the next call on the context. */
int {name}_run({name}_context *context, const void *const *inputs, void **outputs);

/* Says what made the context's last call fail. */
const char *{name}_error(const {name}_context *context);

#ifdef __cplusplus
}}
#endif
#endif
"""


def _in_comment(text: object) -> str:
    """Only plain characters, which can neither end the comment nor continue its line."""
    return re.sub(r"[*/\\?]", "_", json.dumps(str(text))[1:-1])


def write_header(name: str, manifest: Manifest) -> str:
    sides: dict[str, Sequence[object]]
    sides = {"input": manifest.inputs, "output": manifest.outputs, "size": manifest.symbols}
    lines = [
        f" * {side} {k}: {_in_comment(x)}"
        for side, items in sides.items()
        for k, x in enumerate(items)
    ]
    return _HEADER.format(
        mark=MARK,
        name=name,
        NAME=name.upper(),
        summary="\n".join([" *", *lines]),
        statuses=", ".join(f"TW_{status.name}" for status in Status),
        **{f"{side}s": len(items) for side, items in sides.items()},
    )
