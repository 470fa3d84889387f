//! The `rankwise` command.

fn main() -> std::process::ExitCode {
    rankwise::__private::cli()
}
