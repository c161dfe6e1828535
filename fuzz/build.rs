fn main() {
    // Brings in each parser's `checks` module.
    println!("cargo::rustc-cfg=fuzzing");
}
