import shutil

from support.commands import budwood

from budwood import cache


def test_show_and_clear(tiny, model, tmp_path):
    def weights(*options):
        done = budwood("cache", *options, BUDWOOD_CACHE=str(tmp_path))
        assert done.stdout.startswith(f"{tmp_path}\n")
        return next(line for line in done.stdout.splitlines() if line.startswith("weights")).split()[1]

    def run():
        shutil.copytree(cache.folder() / "kernels", tmp_path / "kernels", dirs_exist_ok=True)  # which are slow to make
        return budwood("run", tiny.base(), "Hi", "--max-new-tokens", 4, BUDWOOD_CACHE=str(tmp_path)).stdout

    assert weights() == "0" and (text := run()).strip()
    (mine := tmp_path / "weights" / "mine.bin").write_text("not budwood's")
    assert [weights(), weights("--clear"), weights()] == ["2", "2", "0"]  # the matrices, and the embeddings
    assert mine.exists() and run() == text
