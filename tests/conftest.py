import os
import platform
from pathlib import Path

import pytest
from support import FAMILIES, SMOLLM, TEMPLATE, build_hf_model, build_llama2c_model, build_llama_2

import llamapy
from llamapy.backends.cpu.target import current_target
from llamapy.formats.locate import local_path
from llamapy.loading.devices import open_device

DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

AVX2 = "+avx2,+fma,+f16c"
AVX512 = f"{AVX2},+avx512f,+avx512bw,+avx512vnni"
X86 = {
    "avx512-vnni with bf16": ("znver4", f"{AVX512},+avx512bf16,+sse4a"),
    "avx512-vnni": ("cascadelake", AVX512),
    "avx-vnni": ("alderlake", f"{AVX2},+avxvnni"),
    "avx2": ("haswell", AVX2),
}
ARM = {"neon": ("generic", "+dotprod")}
INSTRUCTION_SETS = (ARM if platform.machine() in ("aarch64", "arm64") else X86) | {
    "portable": ("generic", "")
}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="test CUDA on a real GPU, and not in the simulator")
    parser.addoption("--trained", action="store_true", help="download large trained models, and test those")


def pytest_configure(config):
    os.environ["NUMBA_ENABLE_CUDASIM"] = "0" if config.getoption("gpu") else "1"
    if config.getoption("gpu"):
        try:
            open_device("cuda", None)
        except llamapy.Error as error:
            raise pytest.UsageError(str(error)) from None
    os.environ["LLAMAPY_CACHE"] = str(config.rootpath / ".pytest_cache" / "kernels")


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    cpu, features = INSTRUCTION_SETS[request.param]
    if features and not current_target().has(*features.replace("+", "").split(",")):
        pytest.skip(f"this CPU cannot run {request.param}")
    monkeypatch.setenv("NUMBA_CPU_NAME", cpu)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    assert current_target().instruction_set == request.param.removesuffix(" with bf16")
    assert current_target().multiplies_bf16 == request.param.endswith("bf16")


@pytest.fixture(scope="session")
def data():
    if not DATA.is_dir():
        pytest.skip("the third-party test data is not in ../shared/data")
    return DATA


@pytest.fixture(scope="session")
def smollm():
    try:
        return local_path(SMOLLM)
    except llamapy.Error as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random Hugging Face model in which no width is a multiple of a block."""
    return build_hf_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    folder = build_hf_model(tmp_path_factory.mktemp("chat"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def tiny_window(tmp_path_factory):
    return build_hf_model(tmp_path_factory.mktemp("window"), "bfloat16", family="Mistral", sliding_window=70)


@pytest.fixture(scope="session")
def tiny_mixed(tmp_path_factory):
    """Sliding and full layers, with heads of two sizes, of which some share a cache."""
    return build_hf_model(tmp_path_factory.mktemp("mixed"), **FAMILIES["gemma4 e"])


@pytest.fixture(scope="session")
def tiny_llama2c(tmp_path_factory):
    return build_llama2c_model(tmp_path_factory.mktemp("llama2c") / "model.bin")


@pytest.fixture(scope="session")
def llama_2(tmp_path_factory):
    return build_llama_2(tmp_path_factory.mktemp("llama_2"))


@pytest.fixture(scope="session")
def tiny_gguf(tmp_path_factory, tiny):
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    llamapy.export(tiny, path)
    return path


@pytest.fixture(scope="session")
def wide_gguf(tmp_path_factory):
    """With rows that every quantised type fits."""
    folder = tmp_path_factory.mktemp("wide")
    build_llama_2(
        folder, hidden_size=256, intermediate_size=512, num_attention_heads=4, initializer_range=0.05
    )
    llamapy.export(folder, folder / "model.gguf")
    return folder / "model.gguf"


@pytest.fixture
def few_texts(monkeypatch):
    """To calibrate on."""
    monkeypatch.setattr("llamapy.calibration.calibrator.MAX_TEXTS", 32)
    monkeypatch.setattr("llamapy.calibration.calibrator.TEXT_LENGTH", 96)
    monkeypatch.setattr("llamapy.calibration.calibrator.PROBE_TEXTS", 1)


@pytest.fixture
def notices(caplog):
    caplog.set_level("INFO", "llamapy")
    return caplog
