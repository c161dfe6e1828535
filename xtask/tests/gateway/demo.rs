//! `cargo xtask demo`, as a newcomer runs it.

use std::path::Path;
use std::process::Command;

use xtask::lab::*;
use xtask::shell;

fn demo(host: &Host) -> Command {
    // A shell makes its background jobs ignore SIGINT, and the tests may be one.
    let mut demo = host.command("env");
    demo.args(["--default-signal=INT", env!("CARGO_BIN_EXE_xtask")]);
    demo.arg("demo").env(BINARY_VARIABLE, gateway_binary());
    demo
}

#[test]
fn it_shows_a_blocked_site_and_the_counters_and_ends() {
    let output = shell::read(&mut demo(&Host::new())).unwrap();
    let blocked = format!("curl opens {BLOCKED_SITE}, which sees the node");
    assert!(output.contains(&blocked), "{output}");
    assert!(output.contains("\"active_streams\""), "{output}");
}

#[test]
fn it_can_be_explored_and_ctrl_c_leaves_nothing() {
    let host = Host::new();
    let mut command = demo(&host);
    command.arg("--keep");
    let demo = Process::spawn(command);
    demo.wait_log("Ctrl-C removes");
    let suggested = |words| {
        let line = demo.wait_log(words);
        shell::read(Command::new("sh").args(["-c", &line])).unwrap()
    };
    assert_eq!(suggested("/lan curl"), format!("hello, {}\n", far(101).v4));
    let stats = demo.wait_log("\"pid\"");
    let pid: String = stats.matches(char::is_numeric).collect();
    let daemon = Path::new("/proc").join(pid).join("exe");
    let script = demo.wait_log("/internet ss").replace(" ss -nt", "");
    assert!(daemon.exists() && Path::new(&script).exists());

    demo.signal(Signal::SIGINT);
    wait_until("the gateway and the files to go", || {
        !daemon.exists() && !Path::new(&script).exists()
    });
}
