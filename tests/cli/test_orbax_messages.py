import asyncio
import gc

import tensorstore

from ocl.cli import _silence_orbax


def test_an_abandoned_write_fails_quietly_and_another_task_does_not(tmp_path, caplog):
    """On a full disk Orbax abandons such writes, but only now and then."""
    _silence_orbax()
    (tmp_path / "file").touch()
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": f"file://{tmp_path}/file/state"}}

    async def write():
        await tensorstore.open(spec, create=True, dtype="float32", shape=[1])
        raise AssertionError("the write worked")

    async def other():
        raise ValueError("the caller's own")

    async def abandon():
        await asyncio.wait([asyncio.create_task(write()), asyncio.create_task(other())])

    asyncio.run(abandon())
    gc.collect()
    assert [str(record.exc_info[1]) for record in caplog.records if record.name == "asyncio"] == ["the caller's own"]
