"""Calling one kernel from another by its address.

Numba compiles a function again into each kernel that calls it by name. One that is called by address is compiled
once, and only if it is used, and it can be replaced with no need to compile its callers again.
"""

from functools import cache
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

VECTOR, MATRIX = types.float32[::1], types.float32[:, ::1]


def by_address(*arguments: Any, result: Any = types.none) -> tuple[Any, Any]:
    """For kernels that take and return these Numba types: `call(address, (...))` and `address_of(kernel)`.

    `call` is for use in kernels, and passes any exception on. An address holds only in the process that found it.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        convention = context.call_conv
        function = builder.inttoptr(values[0], convention.get_function_type(result, arguments).as_pointer())
        given = cgutils.unpack_tuple(builder, values[1])
        status, returned = convention.call_function(builder, function, result, arguments, given)
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return context.get_dummy_value() if result == types.none else returned

    @intrinsic
    def call(_: Any, address: Any, given: Any) -> Any:
        return result(types.intp, types.Tuple(arguments)), emit

    @cache
    def address_of(kernel: Any) -> int:
        kernel.compile(arguments)
        compiled = kernel.overloads[arguments]
        assert compiled.signature.return_type == result
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)

    return call, address_of
