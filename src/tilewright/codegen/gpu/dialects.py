"""All that differs between CUDA C++ and OpenCL C. A kernel's body is the same text in both."""

from dataclasses import dataclass

_COMMON = """
typedef signed char i8; typedef short i16; typedef int i32;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;
// An index out of range fails the call. The first is recorded, and index 0 stands in for it.
FUNCTION i64 checked(i64 index, i64 extent, bool wraps, bool counts, GLOBAL i64* fault, i64 step) {
  i64 at = wraps && index < 0 ? index + extent : index;
  if ((u64)at < (u64)extent) return at;
  if (counts && COMPARE_AND_SWAP((GLOBAL i32*)fault, 0, (i32)step) == 0) {
    fault[1] = index;
    fault[2] = extent;
  }
  return 0;
}
"""

_CUDA = """\
typedef long long i64; typedef unsigned long long u64;
#define FUNCTION static __device__ __forceinline__
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define GLOBAL
#define LOCAL
#define SHARED __shared__ __align__(16)
#define BLOCK blockIdx.x
#define THREAD threadIdx.x
#define BARRIER __syncthreads()
#define COMPARE_AND_SWAP atomicCAS
#define PREFETCH(address) asm volatile("prefetch.global.L2 [%0];" :: "l"(address))
// The next launch may start now, and get as far as its own wait.
#define WAIT_FOR_INPUTS \\
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory")
#define RESTRICT __restrict__
#define PARAMETER(type, name, alone) type* alone name
#define POINTER(type, name)
#define ZERO2 make_uint2(0, 0)
#define ZERO4 make_uint4(0, 0, 0, 0)
#define as_float(x) __int_as_float(x)
#define as_int(x) __float_as_int(x)
#define as_double(x) __longlong_as_double(x)
#define as_long(x) __double_as_longlong(x)
FUNCTION float from_float16(unsigned short x) {
  float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y;
}
FUNCTION unsigned short to_float16(float x) {
  unsigned short y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y;
}
FUNCTION float to_tfloat32(float x) {
  int y; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x)); return as_float(y);
}
"""
_DOT = """\
FUNCTION int {name}(int x, int y, int total) {{
  asm("dp4a.{sign}32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(x), "r"(y)); return total;
}}
"""
_MATRIX_STEP = """\
FUNCTION void multiply_{name}({total}* c, int a0, int a1, int a2, int a3, int b0, int b1) {{
  asm volatile("mma.sync.aligned.m16n8k{depth}.row.col.{types} "
    "{{%0, %1, %2, %3}}, {{%4, %5, %6, %7}}, {{%8, %9}}, {{%0, %1, %2, %3}};"
    : "+{kind}"(c[0]), "+{kind}"(c[1]), "+{kind}"(c[2]), "+{kind}"(c[3])
    : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}}
"""
_CUDA += _DOT.format(name="dot4", sign="u") + _DOT.format(name="signed_dot4", sign="s")
_CUDA += "".join(
    _MATRIX_STEP.format(name=name, depth=depth, types=types, total=total, kind=kind)
    for name, depth, types, total, kind in (
        ("tfloat32", 8, "f32.tf32.tf32.f32", "float", "f"),
        ("float16", 16, "f32.f16.f16.f32", "float", "f"),
        ("bfloat16", 16, "f32.bf16.bf16.f32", "float", "f"),
        ("uint8", 32, "s32.u8.s8.s32", "int", "r"),
        ("int8", 32, "s32.s8.s8.s32", "int", "r"),
    )
)

# OpenCL cannot pass a pointer into a buffer, so each comes with an offset in bytes.
_OPENCL = """\
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
typedef long i64; typedef unsigned long u64;
#define FUNCTION
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define GLOBAL __global
#define LOCAL __local
#define SHARED __local __attribute__((aligned(16)))
#define BLOCK get_group_id(0)
#define THREAD get_local_id(0)
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define COMPARE_AND_SWAP atomic_cmpxchg
#define PREFETCH(address)
#define RESTRICT restrict
#define PARAMETER(type, name, alone) __global char* alone name##_base, long name##_offset
#define POINTER(type, name) __global type* name = (__global type*)(name##_base + name##_offset);
#define ZERO2 (uint2)(0)
#define ZERO4 (uint4)(0)
#define READ_PIXEL(image, x, y) as_uint4(read_imagef(image, (int2)((int)(x), (int)(y))))
#define WRITE_PIXEL(image, x, y, v) write_imagef(image, (int2)((int)(x), (int)(y)), as_float4(v))
#ifdef __IMAGE_SUPPORT__
float read_channel(__read_only image2d_t image, int x, int y, int channel) {
  float4 pixel = read_imagef(image, (int2)(x, y));
  return channel == 0 ? pixel.x : channel == 1 ? pixel.y : channel == 2 ? pixel.z : pixel.w;
}
#endif
"""


@dataclass(frozen=True)
class Dialect:
    """`instructions` are the functions of its prelude that stand for primitives."""

    prelude: str
    instructions: frozenset[str]


DIALECTS = {
    "cuda": Dialect(
        _CUDA + _COMMON,
        frozenset(["from_float16", "to_float16", "to_tfloat32", "dot4", "signed_dot4"]),
    ),
    "opencl": Dialect(_OPENCL + _COMMON, frozenset()),
}
