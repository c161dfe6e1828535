//! How the demo announces each step.

pub fn heading(text: &str) {
    println!("\n== {text}");
}
