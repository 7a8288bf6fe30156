import gc
import weakref

from tvm import te
from tvm.target import Target

import topi_ext
from topi_ext.autotvm.provenance import calls_behind


def doubled(data):
    with Target("llvm"):
        return topi_ext.cuda.resize(data, 2 * int(data.shape[2]), "NCW", "nearest", "asymmetric")


def test_a_call_is_remembered_for_just_as_long_as_a_graph_holds_its_output():
    def graph():
        inner = doubled(doubled(te.placeholder((1, 1, 2))))
        return te.compute(inner.shape, lambda *at: inner(*at) + 1)

    out = graph()
    tasks = [weakref.ref(call.task) for call in calls_behind([out])]
    doubled(te.placeholder((1, 1, 3)))
    assert [call.task.workload.out_size for call in calls_behind([out])] == [(4,), (8,)]
    assert len(topi_ext.cuda.schedule_resize(out).mod["main"].params) == 2
    del out
    gc.collect()
    doubled(te.placeholder((1, 1, 3)))
    gc.collect()
    assert [task() for task in tasks] == [None, None]
