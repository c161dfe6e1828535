fn main() -> std::process::ExitCode {
    anytls_userspace::main()
}
