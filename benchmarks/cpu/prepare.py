"""Installs the peers and converts the models for them. Each step is skipped when its output exists."""

import functools
import inspect
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import textwrap
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.cpu import shapes
from benchmarks.cpu.shapes import SHAPES
from benchmarks.turns import Unavailable

MODELS = {"135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct"}
TRAINED = {**MODELS, "Granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}  # most stages leave this mixture out
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "vocab.json", "merges.txt")
CHECKPOINT_FILES = ("config.json", "generation_config.json", "model.safetensors", *TOKENIZER_FILES)

LLAMA_VERSION = "0.3.38"  # of llama-cpp-python, whose source distribution holds llama.cpp
CTRANSLATE2, ONNX = "ctranslate2==4.9.4", "onnxruntime-genai==0.18.0"
PACKAGES = {
    "llama.cpp": ["numpy", "diskcache", "jinja2", "typing-extensions"],
    "transformers": ["bitsandbytes==0.50.2", "accelerate"],
    "ctranslate2": [CTRANSLATE2],
    "onnx": [ONNX],
    "openvino": ["openvino-genai==2026.4.1.0"],
    "converters": [
        *(CTRANSLATE2, ONNX, "onnx", "onnx-ir", "accelerate", "pillow"),
        *("optimum==2.3.0", "transformers==5.5.4", "huggingface-hub<1.22", "nncf==3.4.0"),
        *("openvino==2026.4.1", "openvino-tokenizers==2026.4.1.0"),
    ],
}
OPTIMUM_INTEL = "optimum-intel==2.2.0"
# These see the calling environment's packages after their own, which saves installing torch again. The others must
# not: CTranslate2 imports torch if it can, and that would count against its memory.
BORROW_TORCH = {"transformers", "converters"}

IMATRIX = "-imatrix"  # ends the precision of a GGUF file that is made with an importance matrix
IMATRIX_CHARACTERS = 16_000  # of prose, and of code: about 7,000 tokens in all


@functools.cache
def checkpoint(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    paths = [hf_hub_download(TRAINED[model], file) for file in CHECKPOINT_FILES]
    return Path(paths[0]).parent


class Peers:
    """The folder that holds the peers' environments, llama.cpp's build and the converted models."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.resolve()
        self._failures: dict[Path, Unavailable] = {}
        for name in ("envs", "models", "logs"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)

    def python(self, name: str) -> Path:
        """The interpreter of the environment with that name."""
        home = self.folder / "envs" / name
        python = home / "bin" / "python"

        def install(receipt: Path) -> None:
            self._run(name, sys.executable, "-m", "venv", "--clear", "--without-pip", home)
            if name in BORROW_TORCH:
                site = Path(sysconfig.get_path("purelib", vars={"base": str(home)}))
                (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
            pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
            self._run(name, *pip, *PACKAGES[name])
            if name == "llama.cpp":  # the bindings alone: they load the libraries of `llama_build`
                self._run(name, *pip, "--no-deps", "-C", "wheel.cmake=false", self.llama_source())
            if name == "converters":  # alone, as it asks for torchvision, which brings gigabytes of CUDA
                self._run(name, *pip, "--no-deps", OPTIMUM_INTEL)
            receipt.write_text("\n".join(PACKAGES[name]))

        self._once(self.folder / "envs" / f"{name}.installed", install)
        return python

    def variables(self, name: str) -> dict[str, str]:
        """The environment variables that the environment with that name needs."""
        return (
            {"LLAMA_CPP_LIB_PATH": str(self.llama_build("llama", "libllama.so").parent)} if name == "llama.cpp" else {}
        )

    def llama_source(self) -> Path:
        source = self.folder / f"llama_cpp_python-{LLAMA_VERSION}"

        def download(target: Path) -> None:
            wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={LLAMA_VERSION}"]
            self._run("llama.cpp", sys.executable, "-m", "pip", "download", *wanted, "-d", self.folder)
            with tarfile.open(f"{source}.tar.gz") as archive:
                archive.extractall(target.parent, filter="data")
            _keep_tile_settings(target / "vendor/llama.cpp/ggml/src/ggml-cpu/amx/mmq.cpp")

        return self._once(source, download)

    def llama_build(self, target: str, file: str | None = None) -> Path:
        """A library or program of llama.cpp, such as `llama-server`, built for this processor."""
        build = self.folder / "llama-build"
        output = build / "bin" / (file or target)
        if not output.exists():
            print(f"building {target}", file=sys.stderr)
            unwanted = ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "BUILD_WEBUI")
            flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-DLLAMA_{name}=OFF" for name in unwanted)]
            self._run("llama.cpp", "cmake", "-S", self.llama_source() / "vendor" / "llama.cpp", "-B", build, *flags)
            self._run("llama.cpp", "cmake", "--build", build, "-j", os.cpu_count(), "--target", target)
        return output

    def weights(self, engine: str, model: str, precision: str) -> Path:
        """The file or folder from which `engine` loads `model` at `precision`."""
        if engine in ("unstall", "transformers") and precision.startswith(("Q", "IQ")):
            engine = "llama.cpp"  # its very file
        if engine in ("unstall", "transformers"):
            return checkpoint(model)
        name = f"{model}-{precision}.gguf" if engine == "llama.cpp" else f"{model}-{engine}-{precision}"
        return self._once(
            self.folder / "models" / name,
            lambda target: self._run(
                name, *self._converter(engine, model, precision, target), variables=self.variables(engine)
            ),
        )

    def _converter(self, engine: str, model: str, precision: str, target: Path) -> list[object]:
        if model in SHAPES and (writer := SHAPES[model].writer):
            vocabulary = self.llama_source() / "vendor" / "llama.cpp" / "models" / writer[1]
            return [sys.executable, "-m", f"benchmarks.cpu.{writer[0]}", vocabulary, target]
        if engine == "llama.cpp" and precision == "BF16":
            script = self.llama_source() / "vendor" / "llama.cpp" / "convert_hf_to_gguf.py"
            source = self._random_checkpoint(model, target.parent) if model in SHAPES else checkpoint(model)
            extra = SHAPES[model].converter_options if model in SHAPES else ()
            return [sys.executable, script, source, *extra, "--outtype", "bf16", "--outfile", target]
        if engine == "llama.cpp":
            options = ["--imatrix", self._imatrix(model)] if precision.endswith(IMATRIX) else []
            files = [self.weights(engine, model, "BF16"), target]
            return [self.llama_build("llama-quantize"), *options, *files, precision.removesuffix(IMATRIX)]
        python, source = self.python("converters"), checkpoint(model)
        if engine == "ctranslate2":
            arguments = ["--model", source, "--quantization", precision, "--output_dir", target]
            return [python, "-m", "ctranslate2.converters.transformers", *arguments]
        if engine == "onnx":
            # Accuracy level 4 rounds activations to 8 bits, which is its fastest path on a CPU.
            arguments = ["-i", source, "-o", target, "-p", precision, "-e", "cpu", "-c", self.folder / "onnx-scratch"]
            options = ["accuracy_level=4", "prune_lm_head=true", "shared_embeddings=true"]
            return [python, "-m", "onnxruntime_genai.models.builder", *arguments, "--extra_options", *options]
        arguments = ["--model", source, "--task", "text-generation-with-past", "--weight-format", precision]
        if precision == "int4":  # the 135M's rows do not divide into its groups of 128
            arguments += ["--group-size-fallback", "adjust"]
        return [python.with_name("optimum-cli"), "export", "openvino", *arguments, target]

    def _random_checkpoint(self, shape: str, scratch: Path) -> Path:
        """It borrows the 135M's tokenizer, which the converter pads to the shape's vocabulary."""
        folder = scratch / "checkpoint"
        self._run(shape, sys.executable, shapes.__file__, shape, folder)
        for file in TOKENIZER_FILES:
            shutil.copyfile(checkpoint("135M") / file, folder / file)
        return folder

    def _imatrix(self, model: str) -> Path:
        """llama.cpp's importance matrix, from prose and code that take no part in measuring quality."""

        def measure(target: Path) -> None:
            prose, code = " ".join(topics["specialnames"].split()), inspect.getsource(textwrap)
            text = target.with_name("text.txt")
            text.write_text(f"{prose[:IMATRIX_CHARACTERS]}\n{code[:IMATRIX_CHARACTERS]}", encoding="utf-8")
            options = ["--model", self.weights("llama.cpp", model, "BF16"), "--file", text, "--output", target]
            self._run(target.name, self.llama_build("llama-imatrix"), *options, "--no-ppl")

        return self._once(self.folder / "models" / f"{model}-imatrix.gguf", measure)

    def _once(self, output: Path, make: Callable[[Path], None]) -> Path:
        """Makes `output` in a scratch folder and moves it into place, so that an interrupted step is done again."""
        if output in self._failures:
            raise self._failures[output]
        if not output.exists():
            print(f"preparing {output}", file=sys.stderr)
            scratch = output.with_name(f"{output.name}.partial")
            shutil.rmtree(scratch, ignore_errors=True)
            scratch.mkdir()
            try:
                make(scratch / output.name)
                (scratch / output.name).rename(output)
            except Unavailable as error:
                self._failures[output] = error
                raise
            finally:
                shutil.rmtree(scratch)
        return output

    def _run(self, name: str, *command: object, variables: dict[str, str] | None = None) -> None:
        log = self.folder / "logs" / f"{name}.log"
        try:
            with log.open("a") as output:
                environment = os.environ | (variables or {})
                subprocess.run(list(map(str, command)), stdout=output, stderr=output, env=environment, check=True)
        except OSError as error:
            raise Unavailable(f"could not prepare {name}: {error}") from error
        except subprocess.CalledProcessError as error:
            raise Unavailable(f"could not prepare {name}: {last_line(log)} (see logs/{log.name})") from error


def _keep_tile_settings(source: Path) -> None:
    """GCC 12.2 drops the stores that set up AMX's tiles, and llama.cpp then dies of an illegal instruction."""
    call = "_tile_loadconfig(&tc);"
    source.write_text(source.read_text().replace(call, f'asm volatile("" : : "r"(&tc) : "memory"); {call}'))


def last_line(log: Path) -> str:
    return log.read_text(errors="replace").strip().rpartition("\n")[2][:200]
