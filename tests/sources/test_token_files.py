import resource

import numpy as np
import pytest

from tests.support.data import all_tokens, batches_of, opened, write_llmc, write_npy
from turnout import UserError
from turnout.data.tokenizer import ByteTokenizer

IDS = np.random.default_rng(0).integers(0, 120, 300)


@pytest.mark.parametrize("dtype", ["u1", "i1", "<u2", ">u2", "<i4", ">i8", "<u8"])
def test_npy_of_any_integer_dtype(tmp_path, dtype):
    assert all_tokens(write_npy(tmp_path / "ids.npy", IDS, dtype)) == IDS.tolist()


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.zeros(9), "float64 values"),
        (np.array([1, "a"], object), "object values"),
        (np.zeros((3, 9), int), r"shape \(3, 9\)"),
        (np.zeros(0, int), "is empty"),
        (np.array([1, 2, -100, 3, 4, 5]), "token 2: the id -100 is outside"),
        (np.array([1, 2, 3, 4, 2**32 + 1]), "token 4: the id 4294967297 is outside"),
        (np.array([1, 2**64 - 1], np.uint64), "the id 18446744073709551615 is outside"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, array, message):
    np.save(tmp_path / "ids.npy", array)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "ids.npy")


def test_nanogpt_files_are_uint16(tmp_path):
    ids = IDS * 500
    ids.astype("<u2").tofile(tmp_path / "train.bin")
    assert all_tokens(tmp_path / "train.bin") == ids.tolist()


@pytest.mark.parametrize("scale", [1, 400, 2000])
@pytest.mark.parametrize("dtype", ["uint32", "int64"])
def test_wider_ids_without_a_header_are_never_cut_in_two(tmp_path, dtype, scale):
    path = tmp_path / "train.bin"
    (IDS * scale).astype(dtype).tofile(path)
    with pytest.raises(UserError, match="Give its dtype"):
        opened(path)
    assert all_tokens({"path": path, "dtype": dtype}) == (IDS * scale).tolist()


def test_a_large_tokenizer_makes_a_file_without_a_header_ambiguous(tmp_path):
    IDS.astype("<u2").tofile(tmp_path / "train.bin")
    large = ByteTokenizer()
    large.vocab_size = 128_256
    with pytest.raises(UserError, match="do not fit in uint16"):
        opened(tmp_path / "train.bin", model_tokenizer=large)


def test_llmc_shards_are_one_stream_without_their_headers(tmp_path):
    write_llmc(tmp_path / "web_train_01.bin", IDS[:101])
    write_llmc(tmp_path / "web_train_02.bin", IDS[101:] + 100_000, magic=20240801, version=7, dtype="<u4")
    write_llmc(tmp_path / "web_val_00.bin", IDS)
    expected = np.concatenate([IDS[:101], IDS[101:] + 100_000])
    data = opened(tmp_path / "web_train_*.bin", "data.shuffle=false", "train.global_batch=74")
    (batch,) = batches_of(data, range(1, 2))
    assert batch.tokens.flatten().tolist() == expected[:296].tolist()
    with pytest.raises(UserError, match="both training and held-out files"):
        opened(tmp_path)


def test_other_files_in_a_folder_of_shards_are_announced(tmp_path):
    write_llmc(tmp_path / "a.bin", IDS)
    (tmp_path / "meta.pkl").write_bytes(b"never read")
    assert "left out 1 file(s) not .bin, such as meta.pkl" in opened(tmp_path).notes[0]


@pytest.mark.parametrize(("write", "name"), [(write_llmc, "a.bin"), (write_npy, "a.npy")])
def test_a_file_that_is_cut_short_is_refused(tmp_path, write, name):
    path = write(tmp_path / name, IDS)
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(UserError, match=r"should hold 300 tokens.*cut short"):
        opened(path)


def test_a_file_that_shrinks_during_a_run_is_an_error_and_not_a_bus_fault(tmp_path):
    data = opened(write_npy(tmp_path / "a.npy", np.zeros(10_000)))
    (tmp_path / "a.npy").write_bytes(b"")
    with pytest.raises(UserError, match="changed while it was being read"):
        list(batches_of(data, range(1, 2)))


def test_an_array_under_the_wrong_suffix_is_not_read_as_ids(tmp_path):
    path = write_npy(tmp_path / "a.npy", IDS).rename(tmp_path / "a.bin")
    with pytest.raises(UserError, match=r"is a \.npy file"):
        opened(path)
    assert all_tokens({"path": path, "source": "npy"}) == IDS.tolist()


def test_more_shards_than_the_process_may_open(tmp_path):
    for number in range(600):
        write_llmc(tmp_path / f"{number:03}.bin", [number] * 3)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (400, hard))
    try:
        assert all_tokens(tmp_path) == np.arange(600).repeat(3).tolist()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
