"""CUDA's libraries without a GPU: enough for the real provider to place, check and launch nodes."""

import re
import subprocess
from pathlib import Path

RUNTIME = Path(__file__).with_suffix(".c")
LAUNCHES = re.compile(
    r"Launch(Cooperative)?Kernel|[gG]emm|geam|Matmul$|Memset.*Async|2DAsync"
    "|cudnn(ReduceTensor|.*Forward|BackendExecute)$"
)


def write_stubs(wheel, folder):
    """A library for each of NVIDIA's that the wheel's provider is linked against."""
    provider = wheel / "onnxruntime/capi/libonnxruntime_providers_cuda.so"
    headers = wheel / "headers/nvidia/cu13/include"
    listed = subprocess.check_output(["nm", "-D", "--undefined-only", provider], text=True)
    linked = subprocess.check_output(["readelf", "-d", provider], text=True)
    wanted = {library: [] for library in re.findall(r"\[(libcu.*)\]", linked)}
    written = RUNTIME.read_text()
    for symbol in (line.split()[-1] for line in listed.splitlines()):
        name, _, version = symbol.partition("@")
        if name.lstrip("_").startswith("cu") and f"{name}(" not in written:
            wanted[version or "libcuda.so.1"].append(name)
    # It opens cuDNN only when it needs it, and looks each function up by its name.
    found = re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", provider.read_bytes())
    wanted["libcudnn.so"] = sorted({name.decode() for name in found})
    for library, names in wanted.items():
        # Every other function returns 0, which is success.
        results = {name: "launched()" if LAUNCHES.search(name) else "0" for name in names}
        results |= {name: "*handle = handle, 0" for name in names if name == "cudnnCreate"}
        functions = (f"int {name}(void **handle) {{ return {x}; }}" for name, x in results.items())
        (folder / "stub.c").write_text("\n".join(["int launched(void);", *functions]))
        (folder / "stub.map").write_text(f"{library} {{ global: *; }};")
        link = f"-Wl,-soname,{library},--version-script=stub.map"
        sources = ["stub.c", *[RUNTIME, f"-I{headers}"] * library.startswith("libcudart")]
        sources += ["-L.", "-l:libcudart.so.13"] * library.startswith("libcudnn")
        subprocess.run(
            ["cc", "-shared", "-fPIC", *sources, link, "-o", library], cwd=folder, check=True
        )
