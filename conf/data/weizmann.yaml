name: weizmann
url: https://www.msri.org/people/members/eranb/weizmann_horse_db.tar.gz
