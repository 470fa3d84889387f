//! The rounds after a collective's first, in which every rank has something for every other.
//!
//! Among many ranks they follow Bruck's algorithm: in each step, a rank sends to the one that is twice as far ahead as in
//! the step before. So it has two peers for each doubling of the ranks. Nothing is combined on the way, which would
//! change the order of a sum.

use bytes::Bytes;
use rankwise_proto::error::Error;
use rankwise_proto::rounds::{SENT_DIRECTLY, distances};

use super::parts::{pack, unpack};
use super::team::Session;

impl Session<'_> {
    pub(super) fn sends_directly(&self) -> bool {
        self.size() <= SENT_DIRECTLY
    }

    fn ahead(&self, distance: usize) -> usize {
        (self.team.position + distance) % self.size()
    }

    fn behind(&self, distance: usize) -> usize {
        self.ahead(self.size() - distance)
    }

    fn look_up_partners(&self) -> Result<(), Error> {
        self.look_up(
            distances(self.size()).flat_map(|distance| [self.ahead(distance), self.behind(distance)]),
        )
    }

    /// Sends `contribution(position)` to every other rank, and gives what each sent, by position.
    pub(super) fn exchange<'b>(&self, contribution: impl Fn(usize) -> &'b [u8]) -> Result<Vec<Bytes>, Error> {
        let size = self.size();
        let mut parts = vec![Bytes::new(); size];
        if self.sends_directly() {
            self.send(self.others().map(|to| (to, contribution(to))))?;
            for from in self.others() {
                parts[from] = self.receive(from)?;
            }
            return Ok(parts);
        }
        self.look_up_partners()?;
        // A part is known by how far it goes in all. It moves in the steps whose distances add up to that.
        for distance in distances(size) {
            let moving = (1..size).filter(|whole_way| whole_way & distance != 0);
            let part = |whole_way: usize| match whole_way.is_multiple_of(distance) {
                true => (whole_way, contribution(self.ahead(whole_way))),
                false => (whole_way, &parts[whole_way][..]),
            };
            self.send([(self.ahead(distance), &pack(moving.clone().map(part))[..])])?;
            moving.for_each(|whole_way| parts[whole_way] = Bytes::new());
            unpack(self.receive(self.behind(distance))?, &mut parts)?;
        }
        parts.reverse();
        parts.rotate_right((self.team.position + 1) % size);
        Ok(parts)
    }

    /// As [`Self::exchange`], where all get the same. Then no rank receives a part twice.
    pub(super) fn share(&self, own: &[u8]) -> Result<Vec<Bytes>, Error> {
        if self.sends_directly() {
            return self.exchange(|_| own);
        }
        self.look_up_partners()?;
        let mut parts = vec![Bytes::new(); self.size()];
        for distance in distances(self.size()) {
            let known = (1..distance.min(self.size() - distance)).map(|back| self.behind(back));
            let known = known.map(|from| (from, &parts[from][..])).chain([(self.team.position, own)]);
            self.send([(self.ahead(distance), &pack(known)[..])])?;
            unpack(self.receive(self.behind(distance))?, &mut parts)?;
        }
        Ok(parts)
    }
}
