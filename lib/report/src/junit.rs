//! JUnit XML, which CI servers show as test results.

use std::io;

use fabbench_results::text::printable;
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

/// One test case.
#[derive(Debug, Clone)]
pub struct Case {
    /// The group that it is shown in.
    pub class: String,
    /// Its name within the group.
    pub name: String,
    /// How it ended.
    pub status: Status,
    /// The evidence, in a line.
    pub message: String,
}

/// How a case ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    /// It was judged and is fine.
    Passed,
    /// It was judged and is not.
    Failed,
    /// It could not be judged, and that keeps the whole from passing.
    Error,
    /// It could not be judged, and that is tolerated.
    Skipped,
}

impl Case {
    /// A case for each reason why a whole verdict could not be given.
    pub fn problems(problems: &[String]) -> impl Iterator<Item = Self> {
        problems.iter().enumerate().map(|(index, problem)| Self {
            class: "problems".into(),
            name: format!("problem {}", index + 1),
            status: Status::Error,
            message: problem.clone(),
        })
    }
}

/// One suite of cases, as XML.
pub fn render(suite: &str, cases: impl IntoIterator<Item = Case>) -> io::Result<String> {
    let mut tests = TestSuite::new(suite);
    tests.add_test_cases(cases.into_iter().map(test_case));
    let mut report = Report::new("fabbench");
    report.add_test_suite(tests);
    report.to_string().map_err(io::Error::other)
}

fn test_case(case: Case) -> TestCase {
    let mut status = match case.status {
        Status::Passed => TestCaseStatus::success(),
        Status::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
        Status::Error => TestCaseStatus::non_success(NonSuccessKind::Error),
        Status::Skipped => TestCaseStatus::skipped(),
    };
    let message = printable(&case.message);
    status.set_message(message.as_str());
    let mut test = TestCase::new(printable(&case.name), status);
    test.set_classname(printable(&case.class)).set_system_out(message);
    test
}
