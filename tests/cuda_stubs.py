"""CUDA's libraries with empty functions: enough for a provider to choose its nodes."""

import re
import subprocess

# Every other function returns 0, which is success, and does nothing.
BODIES = {
    **dict.fromkeys(
        ("cudaMalloc", "cudaMallocHost", "cudaHostAlloc"),
        "(void **p, size_t n) { *p = aligned_alloc(256, n + 256 - n % 256); return 0; }",
    ),
    "cudaGetDeviceCount": "(int *n) { *n = 1; return 0; }",
    "cudaGetDevice": "(int *n) { *n = 0; return 0; }",
    "cudaDeviceGetAttribute": "(int *n) { *n = 8; return 0; }",
    "cudaMemGetInfo": "(size_t *a, size_t *b) { *a = *b = 1ul << 34; return 0; }",
    # After the name, every number is 8, and so is the compute capability.
    "cudaGetDeviceProperties": "(int *p) { for (int i = 0; i < 200; i++) p[i] = i < 64 ? 0 : 8; "
    "return 0; }",
}


def write_stubs(provider, folder):
    """A library for each of NVIDIA's that ``provider`` is linked against."""
    listed = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    linked = subprocess.check_output(["readelf", "-d", provider], text=True)
    wanted = {library: [] for library in re.findall(r"\[(libcu.*)\]", linked)}
    for symbol in (line.split()[-1] for line in listed.splitlines()):
        name, _, version = symbol.partition("@")
        if name.lstrip("_").startswith("cu"):
            wanted[version or "libcuda.so.1"].append(name)
    for library, names in wanted.items():
        functions = (f"int {name}{BODIES.get(name, '() { return 0; }')}" for name in names)
        (folder / "stub.c").write_text("\n".join(["#include <stdlib.h>", *functions]))
        (folder / "stub.map").write_text(f"{library} {{ global: *; }};")
        link = f"-Wl,-soname,{library},--version-script=stub.map"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "stub.c", link, "-o", library], cwd=folder, check=True
        )
