// The C++ form of core/wrapper.py: a TensorImpl that carries its shard, its Spec and its AliasState.
#pragma once

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <atomic>
#include <typeinfo>

#include "recycled.h"
#include "spec.h"

namespace hd {

// The bits of AliasState::flags, as in wrapper.py.
constexpr int READ = 1, WRITE = 2, SUM = 4, WAIT = 8, COUNT = 16;

inline PyTypeObject* tensor_class = nullptr;

// Only `flags` may be used without the GIL, and `root` once COUNT is set, which fixes it.
struct AliasState final : c10::intrusive_ptr_target, Recycled<AliasState> {
  AliasState(at::Tensor root, SpecPtr spec) : root(std::move(root)), spec(std::move(spec)) {}
  ~AliasState() override {
    drop(extras);
    drop(wait);
  }

  bool has_extras() const { return extras && !extras.is_none(); }
  int64_t root_version() const { return root.is_inference() ? 0 : root._version(); }

  std::atomic<int> flags{0};
  at::Tensor root;
  SpecPtr spec;
  py::object extras, wait;  // null is None
  std::optional<at::Tensor> total;
  int64_t version = 0;
};
using AliasStatePtr = c10::intrusive_ptr<AliasState>;

// Gives a new tensor its Python class, which torch can't know. Needs the GIL.
inline void adopt(const at::Tensor& tensor) {
  PyObject* object = THPVariable_Wrap(tensor, tensor_class);
  if (!object) throw python_error();
  Py_DECREF(object);  // the tensor keeps it alive
}

inline bool has_tangent(const at::Tensor& x) { return x._fw_grad(0).defined(); }

inline bool is_mode_active() { return c10::impl::TorchDispatchModeTLS::stack_len() > 0; }

struct WrapperStorage final : c10::StorageImpl, Recycled<WrapperStorage> {
  using StorageImpl::StorageImpl;
};

class Sharded final : public c10::TensorImpl, public Recycled<Sharded> {
 public:
  at::Tensor local;
  SpecPtr spec;

  static Sharded* of(const at::TensorBase& tensor) {
    c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
    bool is_ours = impl->is_python_dispatch() && typeid(*impl) == typeid(Sharded);
    return is_ours ? static_cast<Sharded*>(impl) : nullptr;
  }

  // Like any wrapper subclass it has a storage of one device's size, with no memory behind it.
  static at::Tensor fresh(at::Tensor local, const SpecPtr& spec, int64_t offset = 0) {
    static c10::Allocator* const nowhere = c10::GetAllocator(c10::kMeta);
    c10::Storage storage(c10::make_intrusive<WrapperStorage>(
        c10::StorageImpl::use_byte_size_t(), spec->nbytes + offset * spec->dtype.itemsize(),
        at::DataPtr(nullptr, local.device()), nowhere, true));
    storage.unsafeGetStorageImpl()->set_throw_on_mutable_data_ptr();
    c10::DispatchKeySet keys(c10::computeDispatchKey(std::nullopt, c10::kStrided, local.device()));
    auto impl = c10::make_intrusive<Sharded>(std::move(storage), keys, spec->dtype);
    impl->fill(std::move(local), spec, offset);
    return at::Tensor(std::move(impl));
  }

  at::Tensor view(at::Tensor shard, const SpecPtr& layout, int64_t offset) const {
    auto impl = c10::make_intrusive<Sharded>(VIEW, c10::Storage(storage_), key_set_, layout->dtype);
    impl->fill(std::move(shard), layout, offset);
    impl->set_state(state());
    return at::Tensor(std::move(impl));
  }

  AliasState* state_if_any() const { return state_.load(std::memory_order_acquire); }

  // Threads may take views of one tensor at once.
  AliasStatePtr state() const {
    AliasState* found = state_if_any();
    if (!found) {
      auto made = c10::make_intrusive<AliasState>(local, spec);
      if (state_.compare_exchange_strong(found, made.get())) found = made.release();
    }
    return AliasStatePtr::reclaim_copy(found);
  }

  void set_state(AliasStatePtr state) { AliasStatePtr::reclaim(state_.exchange(state.release())); }

  using TensorImpl::TensorImpl;
  ~Sharded() override { set_state({}); }

  void release_resources() override {
    TensorImpl::release_resources();
    local.reset();
    set_state({});
  }

  // Autograd saves tensors through these, which for other subclasses call into Python.
  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(const c10::VariableVersion& version,
                                                         bool may_change) const override {
    if (is_mode_active() || c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::Python)) {
      return TensorImpl::shallow_copy_and_detach(version, may_change);
    }
    at::Tensor copy = view(local, spec, storage_offset_);
    if (!copy.is_inference()) copy.unsafeGetTensorImpl()->set_version_counter(version);
    Gil gil;
    adopt(copy);
    return copy.unsafeReleaseIntrusivePtr();
  }

  c10::intrusive_ptr<TensorImpl> shallow_copy_and_detach(c10::VariableVersion&& version,
                                                         bool may_change) const override {
    return shallow_copy_and_detach(std::as_const(version), may_change);
  }

  void shallow_copy_from(const c10::intrusive_ptr<TensorImpl>& impl) override {
    TensorImpl::shallow_copy_from(impl);
    if (const Sharded* other = of(at::TensorBase(impl))) {
      local = other->local;
      spec = other->spec;
      set_state(other->state());
    }
  }

 private:
  void fill(at::Tensor shard, const SpecPtr& layout, int64_t offset) {
    local = std::move(shard);
    spec = layout;
    set_sizes_and_strides(c10::IntArrayRef(spec->sizes), c10::IntArrayRef(spec->strides), offset);
    set_python_dispatch(true);
  }

  mutable std::atomic<AliasState*> state_{nullptr};  // owns one reference
};

}  // namespace hd
