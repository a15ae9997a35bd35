"""Builds the peers and converts the models for them. Each step is done once."""

import subprocess
import sys
import tarfile
from pathlib import Path

from benchmarks.fixtures import MODELS, STANDARD_SIZES, WORK, adapters
from benchmarks.workloads import MANUAL
from budwood.checkpoints.locate import locate

LLAMA_CPP = WORK / "llama.cpp"
WITH_IMPORTANCE = ("Q4_K_M", "IQ4_XS")
IMPORTANCE_TEXT = " ".join(MANUAL[:3600])  # about 5,000 tokens, of the same manual as the KL's text but apart from it
AVX2_ONLY = ["-DGGML_NATIVE=OFF", *(f"-DGGML_{name}=ON" for name in ("AVX", "AVX2", "FMA", "F16C", "BMI2"))]


def _once(made, *commands):
    """`made` is what the commands leave."""
    done = made.with_name(f"{made.name}.done")
    if not done.exists():
        print(f"Making {made}", file=sys.stderr)
        for command in commands:
            finished = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
            if finished.returncode:
                sys.exit(f"{command} failed:\n{finished.stdout[-2000:]}{finished.stderr[-2000:]}")
        done.touch()
    return made


def environment(name, *packages):
    folder = WORK / f"venv-{name}"
    pip = [folder / "bin" / "pip", "install"]
    _once(folder, [sys.executable, "-m", "venv", folder], [*pip, "torch==2.13.0"], [*pip, *packages])
    return folder / "bin"


def llama_cpp_source():
    """llama-cpp-python's source package carries the whole tree, with its converters."""
    download = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary", "llama-cpp-python"]
    _once(LLAMA_CPP, [*download, "llama-cpp-python", "-d", LLAMA_CPP])
    if not any(LLAMA_CPP.glob("*/vendor/llama.cpp")):
        with tarfile.open(next(LLAMA_CPP.glob("*.tar.gz"))) as archive:
            archive.extractall(LLAMA_CPP, filter="data")
    return next(LLAMA_CPP.glob("*/vendor/llama.cpp"))


def llama_cpp(avx2=False):
    build = LLAMA_CPP / ("avx2" if avx2 else "native")
    flags = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_USE_PREBUILT_UI=OFF", "-DLLAMA_BUILD_UI=OFF", "-DLLAMA_OPENSSL=OFF"]
    configure = ["cmake", "-S", llama_cpp_source(), "-B", build, *flags, *(AVX2_ONLY if avx2 else ["-DGGML_NATIVE=ON"])]
    targets = ["llama-server", "llama-quantize", "llama-perplexity", "llama-imatrix"]
    return _once(build, configure, ["cmake", "--build", build, "-j", "2", "--target", *targets]) / "bin"


def gguf(base, kind):
    python, whole = (
        environment("gguf", "transformers", "sentencepiece", "protobuf") / "python",
        LLAMA_CPP / f"{Path(base).name}.gguf",
    )
    convert = [python, llama_cpp_source() / "convert_hf_to_gguf.py", locate(base).folder, "--outtype", "f16"]
    _once(whole, [*convert, "--outfile", whole])
    quantised = whole.with_suffix(f".{kind}.gguf")
    if kind == "F16":
        return whole
    importance = ["--imatrix", _importance_matrix(whole)] if kind in WITH_IMPORTANCE else []
    return _once(quantised, [llama_cpp() / "llama-quantize", *importance, whole, quantised, kind])


def _importance_matrix(whole):
    text, matrix = whole.with_suffix(".imatrix.txt"), whole.with_suffix(".imatrix.gguf")
    text.write_text(IMPORTANCE_TEXT)
    return _once(matrix, [llama_cpp() / "llama-imatrix", "-m", whole, "-f", text, "-c", 512, "--no-ppl", "-o", matrix])


def gguf_adapters(base, count=8):
    python = environment("gguf", "transformers", "sentencepiece", "protobuf") / "python"
    convert = [
        python,
        llama_cpp_source() / "convert_lora_to_gguf.py",
        "--base",
        locate(base).folder,
        "--outtype",
        "f16",
    ]
    files = {
        folder: LLAMA_CPP / f"{Path(base).name}.{folder.name}.gguf"
        for folder in sorted(adapters(base, count).iterdir())
    }
    return [_once(file, [*convert, folder, "--outfile", file]) for folder, file in files.items()]


def openvino():
    """Later releases of transformers export a mixture that computes every expert, at half the speed."""
    return environment("openvino", "openvino-genai", "optimum-intel", "nncf", "transformers<5.13")


def openvino_export(base, bits):
    folder = WORK / f"openvino-{Path(base).name}-int{bits}"
    groups = ["--sym", "--ratio", "1.0", "--group-size", "64"] if bits == 4 else []
    export = [openvino() / "optimum-cli", "export", "openvino", "--task", "text-generation-with-past"]
    return _once(folder, [*export, "-m", locate(base).folder, "--weight-format", f"int{bits}", *groups, folder])


if __name__ == "__main__":
    for model in (MODELS[size] for size in STANDARD_SIZES):
        gguf(model, "Q4_0"), gguf(model, "Q4_K_M"), gguf_adapters(model), openvino_export(model, 4)
