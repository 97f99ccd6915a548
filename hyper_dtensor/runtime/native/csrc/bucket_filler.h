// The C++ form of the common case in buckets.py: copy a gradient into the bucket that is filling.
#pragma once

#include <ATen/ScalarOps.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/div.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/graph_task.h>

#include "key.h"

namespace hd {

// The rest of one bucket's buffer, which Python lends until it calls `close`. Guarded by the GIL.
class BucketFiller {
 public:
  // `terms` is a buckets._Terms.
  explicit BucketFiller(py::handle terms)
      : buffer_(terms.attr("buffer").cast<at::Tensor>()),
        used_(terms.attr("used").cast<int64_t>()),
        room_(terms.attr("room").cast<int64_t>()),
        key_(terms.attr("key")),
        slot_of_(terms.attr("slot_of")),
        wait_(terms.attr("wait")) {
    open().push_back(this);
  }

  ~BucketFiller() { std::erase(open(), this); }

  // How many elements of the buffer are used now, and how many bytes of room are left.
  std::pair<int64_t, int64_t> close() {
    std::erase(open(), this);
    return {used_, room_};
  }

  size_t size() const { return taken_.size(); }

  // Each gradient that was taken, as its former Spec and its new shard.
  py::list gradients() const {
    py::list found;
    for (const Taken& each : taken_) found.append(py::make_tuple(each.term->object(), each.slot));
    return found;
  }

  // As alias_state.set_wait does with None. Returns the states for which that takes more.
  py::list end_waits() {
    py::list others;
    for (const Taken& each : taken_) {
      if (each.state->has_extras()) {
        others.append(each.state);
      } else {
        each.state->flags &= SUM | COUNT;
        each.state->wait = py::object();
      }
    }
    return others;
  }

  // False if the leaf's gradient needs Python.
  static bool take(const at::Tensor& leaf) {
    const Sharded* own = open().empty() || is_mode_active() ? nullptr : Sharded::of(leaf);
    if (!own || !leaf.grad().defined()) return false;
    const at::Tensor grad = leaf.grad();
    Sharded* x = Sharded::of(grad);
    if (!x || x->spec->reduced != own->spec || !is_ordinary(grad, *x)) return false;
    const SpecPtr term = x->spec;
    if (!term->slot.key) ask_slot(*term, open().back()->slot_of_);
    const int pass = torch::autograd::get_current_graph_task_id();
    const c10::Stream stream = current_stream(x->local);
    for (BucketFiller* filler : open()) {
      if (filler->pass_ == pass && filler->stream_ == stream && filler->key_.is(term->slot.key)) {
        return filler->stage(*x);
      }
    }
    return false;
  }

 private:
  at::Tensor buffer_;
  int64_t used_, room_;
  py::object key_, slot_of_, wait_;
  const int pass_ = torch::autograd::get_current_graph_task_id();
  const c10::Stream stream_ = current_stream(buffer_);
  struct Taken {
    AliasStatePtr state;
    SpecPtr term;
    at::Tensor slot;
  };
  std::vector<Taken> taken_;

  static std::vector<BucketFiller*>& open() {
    static auto* found = new std::vector<BucketFiller*>;
    return *found;
  }

  static c10::Stream current_stream(const at::Tensor& tensor) {
    return c10::impl::VirtualGuardImpl(tensor.device().type()).getStream(tensor.device());
  }

  // This runs Python, and so other threads, which may close fillers.
  static void ask_slot(Spec& term, py::object slot_of) {
    const py::object found = slot_of(term.object());
    if (found.is_none()) {
      term.slot.key = py::none();
    } else {
      std::tie(term.slot.key, term.slot.nbytes, term.slot.length, term.slot.divisor) =
          found.cast<std::tuple<py::object, int64_t, int64_t, int64_t>>();
    }
  }

  // It has no alias to keep in step, and none of the attributes that leaf_hooks.py leaves.
  static bool is_ordinary(const at::Tensor& grad, const Sharded& x) {
    const AliasState* state = x.state_if_any();
    if ((state && state->flags & ~COUNT) || grad.requires_grad() || grad.storage_offset()) return false;
    const py::object object = checked(THPVariable_Wrap(grad));
    PyObject** const notes = _PyObject_GetDictPtr(object.ptr());  // which makes no empty one
    return notes && (!*notes || !PyDict_Size(*notes));
  }

  // As _Bucket.stage does. For a small shard, setting up torch's kernel takes longer than the copy.
  static void put(const at::Tensor& shard, const Spec& term, at::Tensor& slot) {
    if (term.slot.divisor > 1) {
      at::div_out(slot, shard, at::native::wrapped_scalar_tensor(term.slot.divisor));
    } else if (shard.key_set() == slot.key_set() && shard.is_cpu() && shard.strides() == slot.strides() &&
               shard.numel() && shard.numel() < at::internal::GRAIN_SIZE) {
      std::memcpy(slot.mutable_data_ptr(), shard.const_data_ptr(), shard.nbytes());
    } else {
      slot.copy_(shard);
    }
  }

  // As Reducer.place does.
  bool stage(Sharded& x) {
    const SpecPtr term = x.spec, goal = term->reduced;
    if (term->slot.nbytes > room_) return false;
    at::Tensor slot = window(buffer_, goal->local_sizes, goal->local_strides, used_);
    {
      at::AutoDispatchBelowADInplaceOrView below;
      put(x.local, *term, slot);
      if (const int64_t gap = term->slot.length - slot.numel()) {
        window(buffer_, {gap}, {1}, used_ + slot.numel()).zero_();
      }
      if (!slot.is_cpu() && !slot.is_meta()) x.local.record_stream(stream_);
    }
    used_ += term->slot.length;
    room_ -= term->slot.nbytes;
    auto state = c10::make_intrusive<AliasState>(slot, goal);
    state->wait = wait_;
    state->flags = READ | WRITE | WAIT;
    taken_.push_back({state, term, slot});
    x.spec = goal;
    x.set_state(std::move(state));
    x.local = std::move(slot);
    return true;
  }
};

}  // namespace hd
