"""Patches for a copy of TileLang that make e5m2 keep infinity, as docs/accepting.md tells."""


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
