//! Reads a command line as Python's argparse does, and writes it in the one way that clap is given.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use clap::{Arg, Args, Command};
use rankwise_proto::error::{Error, ErrorKind, error};

use super::flags::Options;
use crate::config::mistake::nearest;

/// The flag that `written` names or begins, with underscores or hyphens.
fn long_flag<'a>(command: &'a Command, written: &str) -> Result<(&'a str, &'a Arg), String> {
    let name = written.replace('_', "-");
    let flags = || command.get_arguments().filter_map(|flag| Some((flag.get_long()?, flag)));
    let begun: Vec<_> = flags().filter(|(long, _)| long.starts_with(&name)).collect();
    match (begun.iter().find(|(long, _)| *long == name), &begun[..]) {
        (Some(flag), _) | (None, [flag]) => Ok(*flag),
        (None, []) => {
            let fix = nearest(&name, flags().map(|(long, _)| long));
            let fix = fix
                .map_or("see `rankwise run --help`".to_owned(), |long| format!("did you mean `--{long}`?"));
            Err(format!("there is no flag `--{written}`; {fix}"))
        }
        (None, several) => {
            let names: Vec<&str> = several.iter().map(|(long, _)| *long).collect();
            Err(format!("`--{written}` could be `--{}`; write more of it", names.join("`, `--")))
        }
    }
}

/// If `args` are those of `rankwise run`: with each flag in full, and `--` before the script.
pub(in crate::cli) fn spell_out(mut args: Vec<OsString>) -> Result<Vec<OsString>, Error> {
    if args.get(1).is_none_or(|word| word != "run") {
        return Ok(args);
    }
    let mut command = Options::augment_args(Command::new("run"));
    command.build();
    let is_flag = |word: &OsString| word.len() > 1 && word.as_bytes()[0] == b'-' && word != "--";
    let is_value = |word: &OsString| !is_flag(word) || word.as_bytes()[1].is_ascii_digit();
    let mut words = args.split_off(2).into_iter().peekable();
    while let Some(word) = words.next_if(is_flag) {
        let (word, takes_value) = match word.as_bytes().strip_prefix(b"--") {
            Some(rest) => {
                let (name, value) =
                    rest.split_at(rest.iter().position(|&byte| byte == b'=').unwrap_or(rest.len()));
                let found = long_flag(&command, &String::from_utf8_lossy(name));
                let (long, flag) = found.map_err(|problem| error(ErrorKind::Config, problem))?;
                (
                    [b"--", long.as_bytes(), value].concat(),
                    value.is_empty() && flag.get_action().takes_values(),
                )
            }
            None => {
                let has_value = |letter: &u8| {
                    command.get_arguments().any(|flag| {
                        flag.get_short() == Some((*letter).into()) && flag.get_action().takes_values()
                    })
                };
                let is_last = word.as_bytes().iter().position(has_value) == Some(word.len() - 1);
                (word.into_vec(), is_last)
            }
        };
        let value = words.next_if(|next| takes_value && is_value(next));
        let value = value.map(|value| [b"=", value.as_bytes()].concat()).unwrap_or_default();
        args.push(OsString::from_vec([word, value].concat()));
    }
    // One `--` is dropped, if it stands right before or after the script.
    let is_before = words.next_if_eq("--").is_some();
    args.extend(["--".into()].into_iter().chain(words.next()));
    words.next_if(|word| !is_before && word == "--");
    args.extend(words);
    Ok(args)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn spelled(line: &str) -> String {
        let args = ["rankwise", "run"].into_iter().chain(line.split(' ')).map(OsString::from).collect();
        spell_out(args)
            .map_or_else(|error| error.to_string(), |args| args[2..].join(" ".as_ref()).display().to_string())
    }

    #[test]
    fn flags_end_at_the_script() {
        for (line, expected) in [
            (
                "--nproc 2 --rdzv_c=a_b=1 --no_p x --nproc",
                "--nproc-per-node=2 --rdzv-conf=a_b=1 --no-python -- x --nproc",
            ),
            ("-mt 3 -r1 --node_rank -1 x -- -- a", "-mt=3 -r1 --node-rank=-1 -- x -- a"),
            ("-- x -- a", "-- x -- a"),
            ("x a -- b", "-- x a -- b"),
            ("--nnode", "--nnodes --"),
            ("--master x", "`--master` could be `--master-addr`, `--master-port`; write more of it"),
            ("--nnodez 2", "there is no flag `--nnodez`; did you mean `--nnodes`?"),
        ] {
            assert_eq!(spelled(line), expected);
        }
    }
}
