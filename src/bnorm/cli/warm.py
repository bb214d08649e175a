"""`bnorm warm`."""

from typing import Annotated

import typer

from bnorm import settings
from bnorm.arrays.base import ITEMSIZES
from bnorm.arrays.numpy_arrays import dtype_name
from bnorm.backend.native import processor
from bnorm.call import ahead
from bnorm.cli import output
from bnorm.errors import BadValueError, Error


def warm(
    dtype: Annotated[
        list[str] | None, typer.Option(help="f32, f64, f16 or bf16. Repeat it for several.")
    ] = None,
) -> None:
    """Compile the usual CPU kernels now, so that no first call waits."""
    given = [name for names in dtype or ["f32"] for name in names.split(",")]
    for name in given:
        if dtype_name(name) not in ITEMSIZES:
            raise BadValueError(f"--dtype is {name!r}; use f32, f64, f16 or bf16")
    dtypes = list(dict.fromkeys(map(dtype_name, given)))

    from bnorm.backend.native import compiler

    folder = settings.cache_dir()
    if fault := compiler.why_not_stored():
        raise Error(f"kernels cannot be kept in {folder}: {fault}. Set BNORM_CACHE_DIR elsewhere")
    ahead.usual(dtypes)
    output.say(f"The kernels for {' and '.join(dtypes)} are in {folder}.")
    output.say(
        f"They serve this kind of processor ({processor.target().cpu}); another compiles its own."
    )
