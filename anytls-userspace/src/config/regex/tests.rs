use fastrand::Rng;

use super::Regex;

fn random_text(random: &mut Rng, pieces: &[&str], most: usize) -> String {
    let count = random.usize(..=most);
    (0..count)
        .map(|_| pieces[random.usize(..pieces.len())])
        .collect()
}

/// The other engine is only a development dependency.
#[test]
fn it_agrees_with_an_independent_engine() {
    #[rustfmt::skip]
    let pieces = [
        "a", "a", "b", "B", "港", "1", "-", ".", r"\.", "?", "*", "+", "*?", "+?", "{2}", "{0,2}",
        "{1,}", "|", "(", "(", ")", ")", "(?:", "(a|b)", "(a|)", "(?i)", "(?i:b)", "[ab]", "[^a]",
        "[a-]", "[A-b]", r"[\d.]", r"[^\W]", r"\d", r"\D", r"\w", r"\S", r"\b", r"\B", "^", "$",
        "(?=a)", "(?!b)", "(?=.*1)", "(?!.*港)", "(?<=a)", "(?<!a|1b)", "(?=", "(?!", "(?<=", "(?<!",
        r"\x61",
    ];
    let mut random = Rng::with_seed(11);
    let (mut matched, mut missed) = (0, 0);
    for _ in 0..8000 {
        let pattern = random_text(&mut random, &pieces, 6);
        let ours = Regex::new(&pattern, false);
        // It has no flags that start in the middle.
        let theirs = match pattern.strip_prefix("(?i)") {
            Some(rest) => regress::Regex::with_flags(rest, "i"),
            None => regress::Regex::new(&pattern),
        };
        let Ok(theirs) = theirs else { continue };
        let ours = ours.unwrap_or_else(|error| panic!("{pattern}: {error}"));
        for _ in 0..12 {
            let text = random_text(&mut random, &["a", "a", "b", "B", "1", ".", " ", "港"], 7);
            let expected = theirs.find(&text).is_some();
            assert_eq!(ours.is_match(&text), expected, "{pattern} on {text}");
            *(if expected { &mut matched } else { &mut missed }) += 1;
        }
    }
    assert!(matched > 8000 && missed > 8000, "{matched} {missed}");
}

#[test]
fn flags_and_classes_read_as_in_go() {
    for (pattern, hit, miss) in [
        ("a(?i)b|c", "C", "Ab"),
        ("((?i)a)b", "Ab", "AB"),
        ("(?i)a(?-i)b", "Ab", "AB"),
        ("(?x) a b # c", "ab", "a b"),
        (r"\A[[:alpha:]][[:^digit:]]\z", "a-", "a1"),
        (r"^\p{Han}\u6e2f\x{1F1ED}", "香港🇭🇰", "a港🇭🇰"),
        ("^[]a]{,x}$", "]{,x}", "]"),
        ("(?i)^[а-я]É$", "Жé", "Zé"),
    ] {
        let regex = Regex::new(pattern, false).unwrap();
        assert!(regex.is_match(hit) && !regex.is_match(miss), "{pattern}");
    }
}

#[test]
fn replacements_name_their_groups() {
    for (pattern, replacement, expected) in [
        (r"(\w+)-(?<n>\d+)", "${n}.$1$9", "01.HK 2.US"),
        (r"\d+?", "<$0>", "HK-<0><1> US-<2>"),
        (r"(?<=-)(0)?\d", "$$$1$", "HK-$0$ US-$$"),
        ("^|$", "|", "|HK-01 US-2|"),
        ("x", "y", "HK-01 US-2"),
    ] {
        let regex = Regex::new(pattern, false).unwrap();
        assert_eq!(regex.replace_all("HK-01 US-2", replacement), expected);
    }
}

/// Plain backtracking would never end on these.
#[test]
fn no_expression_takes_exponential_time() {
    let name = "a".repeat(200) + "!";
    let stars = ".*".repeat(50) + "b";
    let looks = format!("^{}a{}b", "((?=".repeat(8), ").)*".repeat(8));
    for pattern in [
        r"^(\w+\s?)*HK$",
        "(a|a)*b",
        "(?=(a*)*b)",
        "(?<=b(a+)+)",
        &stars,
        &looks,
    ] {
        let regex = Regex::new(pattern, false).unwrap();
        assert!(!regex.is_match(&name), "{pattern}");
    }
}

#[test]
fn what_cannot_be_matched_is_refused_with_its_cause() {
    for (pattern, cause) in [
        ("(a", "never closed"),
        ("a)", "closes nothing"),
        ("[a", "in the middle"),
        ("*", "nothing to repeat"),
        (r"(a)\1", "back-references"),
        ("(((){999}){999}){999}", "too large"),
        (&"(".repeat(4000), "more than 64 deep"),
        (&"a".repeat(5000), "longer than 4096"),
    ] {
        let error = Regex::new(pattern, false).unwrap_err();
        assert!(error.cause().contains(cause), "{error}");
    }
}
