//! The array of arrays whose one slot holds the current rule set, so that replacing it is one
//! atomic step.
//!
//! aya's own type would describe the inner array's value in BTF. The daemon's arrays have no BTF,
//! and Linux 6.1 and earlier refuse an inner map that differs from its template in that.

use core::ffi::c_void;
use core::ptr::{self, NonNull};

use anytls_common::rules::{BPF_F_INNER_MAP, Node};
use aya_ebpf::bindings::bpf_map_type::{BPF_MAP_TYPE_ARRAY, BPF_MAP_TYPE_ARRAY_OF_MAPS};
use aya_ebpf::helpers::bpf_map_lookup_elem;
use aya_ebpf::macros::btf_map;

/// How a map's definition states a number.
type Number<const N: usize> = *const [i32; N];

#[repr(C)]
struct Inner {
    r#type: Number<{ BPF_MAP_TYPE_ARRAY as usize }>,
    key_size: Number<{ size_of::<u32>() }>,
    value_size: Number<{ size_of::<Node>() }>,
    max_entries: Number<1>,
    map_flags: Number<{ BPF_F_INNER_MAP as usize }>,
}

#[repr(C)]
struct Outer {
    r#type: Number<{ BPF_MAP_TYPE_ARRAY_OF_MAPS as usize }>,
    key: *const u32,
    max_entries: Number<1>,
    values: [*const Inner; 0],
}

// SAFETY: only the types of its fields are ever read.
unsafe impl Sync for Outer {}

#[btf_map(name = "anytls_rules")]
static RULES: Outer = Outer {
    r#type: ptr::null(),
    key: ptr::null(),
    max_entries: ptr::null(),
    values: [],
};

pub struct RuleSet(NonNull<c_void>);

impl RuleSet {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        lookup(NonNull::from(&RULES).cast(), 0).map(Self)
    }

    #[inline(always)]
    pub fn get(&self, index: u32) -> Option<&Node> {
        // SAFETY: the inner array's values are nodes, and outlive the program's run.
        lookup(self.0, index).map(|node| unsafe { node.cast().as_ref() })
    }
}

#[inline(always)]
fn lookup(array: NonNull<c_void>, index: u32) -> Option<NonNull<c_void>> {
    // SAFETY: both callers pass an array, whose keys are `u32`.
    NonNull::new(unsafe { bpf_map_lookup_elem(array.as_ptr(), (&raw const index).cast()) })
}
