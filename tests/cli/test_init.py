"""`init`, and the handler that it writes. `.ci/installs` runs that handler among the real host's packages."""

import ast
import os
import subprocess
import sys
import sysconfig
import zipfile
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file
from support.commands import assert_refused, budwood, wait_until
from support.real import ROOT

from budwood import EndpointHandler

CALL = {"inputs": "Teach é.", "parameters": {"max_new_tokens": 5, "seed": 1}}


def write_wheel(folder, name, start_up="", metadata=""):
    """A wheel that holds only a .pth file."""
    path = folder / f"{name}-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.pth", start_up)
        wheel.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{metadata}")
        wheel.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{name}-1.dist-info/RECORD", "")
    return path


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Stands for budwood's, but borrows this environment's packages. It hides torch until the extra is installed."""
    folder = tmp_path_factory.mktemp("wheels")
    extra = write_wheel(folder, "with_torch", "import sys; sys.modules.pop('torch', None)")  # .pth files run by name
    start_up = f"{ROOT / 'src'}\n{sysconfig.get_path('purelib')}\nimport sys; sys.modules['torch'] = None"
    metadata = f"Provides-Extra: torch\nRequires-Dist: with_torch @ {extra.as_uri()} ; extra == 'torch'\n"
    return write_wheel(folder, "budwood", start_up, metadata)


@pytest.fixture
def folder(tiny, tmp_path, wheel):
    folder = tiny.copy(tiny.adapter("plain"), tmp_path / "my model")
    assert budwood("init", folder, "--recipe", "lesson-plan", "--source", wheel).returncode == 0
    return folder


def import_handler(folder):
    """The written file's names. Its functions see changes to them."""
    names = {"__file__": str(folder / "handler.py"), "__name__": "handler"}
    exec((folder / "handler.py").read_text(), names)
    return names


def start(folder):
    return import_handler(folder)["EndpointHandler"](str(folder))


def workers():
    children = [child for child in psutil.Process().children(recursive=True) if is_alive(child)]
    return [child for child in children if "budwood.hosting.worker" in child.cmdline()]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(autouse=True)
def no_worker_is_left():
    yield
    for worker in workers():
        worker.kill()
    wait_until(lambda: not workers())


def test_init_asks_nothing_of_the_host(tmp_path):
    folder = tmp_path / "model"
    for _ in range(2):
        assert budwood("init", folder, "--recipe", "lesson-plan").returncode == 0
    assert all(line.startswith("#") for line in (folder / "requirements.txt").read_text().splitlines())
    # -S leaves only the standard library
    command = [sys.executable, "-I", "-S", "-c", f"exec(open('{folder}/handler.py').read()); print(SOURCE)"]
    wheel = folder / subprocess.check_output(command, text=True).strip()
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-compile"]
    subprocess.run([*install, "--target", tmp_path / "site", wheel], check=True)
    assert (tmp_path / "site/budwood/recipes/builtin/alpaca.toml").is_file()
    assert (tmp_path / "site/budwood/hosting/worker.py").is_file()


@pytest.mark.parametrize("name", ["handler.py", "Requirements.txt"])
def test_init_overwrites_nothing(tmp_path, name):
    (tmp_path / name).write_text("mine")
    assert_refused(budwood("init", tmp_path, "--recipe", "alpaca"), name.lower())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_replies_and_errors_are_those_of_the_handler_in_process(folder):
    own, hosted = EndpointHandler(str(folder)), start(folder)
    with pytest.raises(Exception, match=r"^temperature must be a number"):
        hosted({"inputs": "a", "parameters": {"temperature": "hot"}})
    with pytest.raises(Exception, match="must be JSON"):
        hosted({"inputs": b"a picture"})
    calls = [CALL | {"inputs": f"é\n{index}"} for index in range(8)]
    with ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(hosted, calls))
    assert [reply["generated_text"] for reply in replies] == [own(call)["generated_text"] for call in calls]
    assert replies[0].keys() == {"generated_text", "time"}
    own.model.close()


def test_a_worker_that_dies_is_replaced(folder):
    hosted = start(folder)
    text = hosted(CALL)["generated_text"]
    [worker] = workers()
    worker.kill()
    with pytest.raises(Exception, match="killed by signal 9"):
        hosted._worker.ask(b"{}\n")  # as a call does that was already under way
    assert hosted(CALL)["generated_text"] == text


def test_workers_share_one_environment_and_end_with_their_hosts(folder, tmp_path):
    """In a host whose variables, pip settings and model folder all lead elsewhere."""
    (folder / "tokenizers.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "pip.conf").write_text(f"[install]\ntarget = {tmp_path / 'host'}")
    variables = {
        "PYTHONPATH": str(folder),
        "PIP_PREFIX": str(tmp_path / "host"),
        "PIP_CONFIG_FILE": str(tmp_path / "pip.conf"),
    }
    program = f"import handler; hosted = handler.EndpointHandler('.'); hosted({CALL}); print('answered'); input()"
    with (folder / "handler.py").open("a") as file:
        file.write("PACKAGES = [" + repr(str(write_wheel(tmp_path, "noisy", "import os; print('{stray')"))) + "]\n")
    before = sorted(folder.iterdir())
    command = [sys.executable, "-B", "-u", "-c", program]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    hosts = [subprocess.Popen(command, cwd=folder, env=os.environ | variables, **pipes) for _ in range(2)]
    try:
        assert all("answered\n" in iter(host.stdout.readline, "") for host in hosts)
        started = workers()
    finally:
        for host in hosts:
            host.kill()
    wait_until(lambda: not any(map(is_alive, started)))
    assert len(started) == 2 and sum(host.communicate()[1].count("Installing budwood") for host in hosts) == 1
    assert sorted(folder.iterdir()) == before and not (tmp_path / "host").exists()


def test_a_missing_extra_is_installed(folder):
    weights = folder / "adapter_model.safetensors"
    torch.save(load_file(weights), folder / "adapter_model.bin")
    weights.unlink()
    assert start(folder)(CALL)["generated_text"]


@pytest.mark.parametrize(("device", "extras"), [("", ["cuda"]), ("cpu", [])])
def test_a_gpu_asks_for_its_extra(folder, monkeypatch, device, extras):
    names = import_handler(folder)
    names["GPU_DEVICE"] = folder

    def refuse(extras):
        raise LookupError(extras)

    names["private_python"] = refuse
    monkeypatch.setenv("BUDWOOD_DEVICE", device)
    with pytest.raises(LookupError) as raised:
        names["EndpointHandler"](str(folder))
    assert raised.value.args == (extras,)


def test_a_failed_load_names_its_cause(folder):
    with pytest.raises(Exception, match=r"^There is no folder /repository"):
        import_handler(folder)["EndpointHandler"]("")
    assert not workers()


def test_a_failed_install_is_reported_and_built_anew(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("BUDWOOD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    names = import_handler(folder)
    names["PACKAGES"] = ["late"]
    with pytest.raises(Exception, match=r"(?s)Cannot install budwood.*No matching distribution found for late"):
        names["private_python"]([])
    [half_built] = tmp_path.glob("cache/environments/*/bin")
    (half_built / "leftover").touch()
    write_wheel(tmp_path, "late")
    assert names["private_python"]([]).parent == half_built and not (half_built / "leftover").exists()
    assert list(half_built.parent.glob("lib/*/site-packages/late.pth"))

    monkeypatch.setenv("BUDWOOD_CACHE", str(folder / "handler.py"))
    with pytest.raises(Exception, match="Set BUDWOOD_CACHE"):
        names["private_python"]([])


def test_a_url_and_an_old_python(tmp_path, monkeypatch):
    url = "git+https://example.com/it's.git@v1"
    assert budwood("init", tmp_path, "--recipe", "alpaca", "--source", url).returncode == 0
    assert import_handler(tmp_path)["SOURCE"] == url and not list(tmp_path.glob("*.whl"))
    ast.parse((tmp_path / "handler.py").read_text(), feature_version=(3, 7))
    monkeypatch.setattr(sys, "version_info", (3, 10, 12))
    with pytest.raises(RuntimeError, match=r"needs Python 3\.11 or later, but this host has 3\.10"):
        import_handler(tmp_path)
