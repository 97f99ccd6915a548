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
    const Sharded* own = is_mode_active() ? nullptr : Sharded::of(leaf);
    if (!own || !leaf.grad().defined()) return false;
    const at::Tensor grad = leaf.grad();
    Sharded* x = Sharded::of(grad);
    if (!x || grad.requires_grad() || has_notes(grad)) return false;
    const AliasState* state = x->state_if_any();
    const bool has_no_aliases = !state || !(state->flags & ~COUNT);
    const SpecPtr term = x->spec;
    if (term == own->spec && !term->reduced) return has_no_aliases || is_staged(*state);
    if (term->reduced != own->spec || !has_no_aliases || grad.storage_offset()) return false;
    BucketFiller* filler = with_room_for(*term, x->local);
    if (filler) filler->stage(*x);
    return filler;
  }

  // A gradient in a bucket, into whose shard the caller writes the term. Undefined if that needs Python.
  static at::Tensor reserve(const SpecPtr& term, const at::Tensor& beside) {
    BucketFiller* filler = with_room_for(*term, beside);
    if (!filler || term->slot.divisor > 1) return {};
    const at::Tensor grad = Sharded::fresh(filler->next_slot(*term), term->reduced);
    filler->occupy(term, *Sharded::of(grad));
    return grad;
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

  static BucketFiller* with_room_for(Spec& term, const at::Tensor& beside) {
    if (!term.slot.key && !open().empty()) ask_slot(term, open().back()->slot_of_);
    const int pass = torch::autograd::get_current_graph_task_id();
    for (BucketFiller* filler : open()) {
      if (filler->pass_ == pass && filler->key_.is(term.slot.key) && filler->stream_ == current_stream(beside)) {
        return term.slot.nbytes <= filler->room_ ? filler : nullptr;
      }
    }
    return nullptr;
  }

  static bool is_staged(const AliasState& state) {
    return std::ranges::any_of(open(), [&](const BucketFiller* each) { return each->wait_.is(state.wait); });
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

  // Such as the attributes that leaf_hooks.py leaves.
  static bool has_notes(const at::Tensor& grad) {
    const py::object object = checked(THPVariable_Wrap(grad));
    PyObject** const notes = _PyObject_GetDictPtr(object.ptr());  // which makes no empty one
    return !notes || (*notes && PyDict_Size(*notes));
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

  at::Tensor next_slot(const Spec& term) const {
    return window(buffer_, term.reduced->local_sizes, term.reduced->local_strides, used_);
  }

  // As Reducer.place does.
  void stage(Sharded& x) {
    const SpecPtr term = x.spec;
    at::Tensor slot = next_slot(*term);
    at::AutoDispatchBelowADInplaceOrView below;
    put(x.local, *term, slot);
    if (!slot.is_cpu() && !slot.is_meta()) x.local.record_stream(stream_);
    x.spec = term->reduced;
    x.local = std::move(slot);
    occupy(term, x);
  }

  // For a gradient whose shard is the next slot.
  void occupy(const SpecPtr& term, Sharded& x) {
    if (const int64_t gap = term->slot.length - x.local.numel()) {
      window(buffer_, {gap}, {1}, used_ + x.local.numel()).zero_();
    }
    used_ += term->slot.length;
    room_ -= term->slot.nbytes;
    auto state = c10::make_intrusive<AliasState>(x.local, x.spec);
    state->wait = wait_;
    state->flags = READ | WRITE | WAIT;
    taken_.push_back({state, term, x.local});
    x.set_state(std::move(state));
  }
};

}  // namespace hd
