"""Patches for a copy of TileLang that make e5m2 keep infinity, as docs/accepting.md tells."""

CONVERTERS = ["float", "float2", "halfraw", "halfraw2", "bfloat16raw", "bfloat16raw2"]


def insert_after(path, line, addition):
    text = path.read_text()
    assert line in text
    path.write_text(text.replace(line, f"{line}\n{addition}", 1))


def patch_scalar(tilelang, limit="INFINITY"):
    """Scalar float32 goes through CUTLASS. From `limit` on, it gives infinity."""
    line = 'asm volatile("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(tmp) : "f"(y), "f"(flt));'
    insert_after(
        tilelang / "3rdparty/cutlass/include/cutlass/float8.h",
        line,
        f"if (fabsf(flt) >= {limit}) tmp = (tmp & 0x80) | 0x7C;",
    )


def patch_others(tilelang):
    """Vectors and half types go through CUDA's converters, which can be told not to saturate at all."""
    names = [f"__nv_cvt_{each}_to_fp8{'x2' * each.endswith('2')}" for each in CONVERTERS]
    macros = [f"#define {name}(x, mode, kind) {name}(x, kind == __NV_E5M2 ? __NV_NOSAT : mode, kind)" for name in names]
    insert_after(tilelang / "src/tl_templates/cuda/cuda_fp8.h", "#include <cuda_fp8.h>", "\n".join(macros))
